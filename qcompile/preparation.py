"""`prepare`: from a float model to one that trains with quantization."""

import copy
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qcompile import specs
from qcompile.errors import QCompileError
from qcompile.frontend.freezer import freeze
from qcompile.frontend.network import Network, module_path, op_name
from qcompile.frontend.trace import trace
from qcompile.methods import METHODS, Method
from qcompile.methods.claims import assign_claims, select
from qcompile.passes import Pass, run_passes
from qcompile.passes.training import PinBatchNormRounding
from qcompile.passes.training.blocks import is_layer
from qcompile.quantizers.calibration import activation_quantizers, calibrate


def prepare(
    model: nn.Module,
    example: Tensor | Sequence[Tensor],
    method: str | Method | Sequence[str | Method] = "xnor",
    skip: Sequence[str] | None = None,
    passes: Sequence[Pass[Network]] = (),
) -> Network:
    """A copy of `model` with quantizers inserted, in the same mode and ready for any training loop.

    `example` is a batch of inputs, or one per argument. `skip` lists globs of module paths that
    stay in float: by default the model's `float_layers`, or its first and last weighted layers.
    `passes` are training passes to run before the methods' own.
    """
    examples = _as_examples(example)
    methods = [_as_method(m) for m in ([method] if isinstance(method, str | Method) else method)]
    if not any("weight" in each.sites() for each in methods):
        methods[:0] = [_as_method(each.default_base) for each in methods if each.default_base]
    _check_one_update_rule(methods)
    net = run_passes(trace(model, examples), [*passes, PinBatchNormRounding()])

    layers = list(dict.fromkeys(str(node.target) for node in net.graph.nodes if is_layer(node)))
    declared = getattr(model, "float_layers", None)
    outer = layers[:1] + layers[-1:] if declared is None else select(declared, layers)
    claims = assign_claims(methods, layers, outer, [skip] if isinstance(skip, str) else skip)
    if any(claims):
        _report_computed_weights(net)
    # Methods that claim nothing, and so only watch the network, see it in its final form.
    for each, claim in sorted(zip(methods, claims, strict=True), key=_attachment_order):
        each.attach(net, claim)
    net.methods = nn.ModuleList(methods)
    net.to(examples[0].device)

    if quantizers := activation_quantizers(net):
        calibrate(net, [tuple(examples)])
        for quantizer in quantizers:
            quantizer.seen.zero_()  # the example may be noise, so real data starts afresh
    freeze(net)  # what cannot be compiled should fail now, not after training
    return net.train(model.training)


def _attachment_order(entry: tuple[Method, object]) -> tuple[bool, bool]:
    sites = entry[0].sites()
    return not sites, "accumulator" in sites


def _as_examples(example: Tensor | Sequence[Tensor]) -> list[Tensor]:
    examples = [
        torch.as_tensor(x) for x in (example if isinstance(example, tuple | list) else [example])
    ]
    for x in examples:
        if x.dtype != torch.float32 or x.dim() < 2:
            raise QCompileError(
                f"an example must be a float32 batch, not {x.dtype} of shape {tuple(x.shape)}"
            )
    return examples


def _as_method(method: str | Method) -> Method:
    made = (
        specs.create("method", method, METHODS)
        if isinstance(method, str)
        else copy.deepcopy(method)
    )
    if not isinstance(made, Method):
        raise QCompileError(f"{method!r} is not a qcompile.Method")
    return made


def _check_one_update_rule(methods: Sequence[Method]) -> None:
    owners = [method.name for method in methods if method.update_rule()]
    if len(owners) > 1:
        raise QCompileError(f"methods {' and '.join(owners)} both claim the optimizer's step")


def _report_computed_weights(net: Network) -> None:
    for node in net.graph.nodes:
        if op_name(node) in ("conv1d", "conv2d", "linear"):
            name = module_path(node) or node.name
            warnings.warn(f"{name} stays in float: its weights are computed", stacklevel=3)
