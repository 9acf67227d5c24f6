"""`prepare`: from a float model to one that trains with quantization."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qcompile.common import specs
from qcompile.errors import QCompileError
from qcompile.frontend.torch.freezer import to_graph
from qcompile.frontend.torch.hoisting import hoist_layers
from qcompile.frontend.torch.network import Network, all_modules, located, module_path
from qcompile.frontend.torch.precision import full_precision
from qcompile.frontend.torch.state import preserved
from qcompile.frontend.torch.trace import trace
from qcompile.methods import METHODS, Method
from qcompile.methods.claims import assign_claims, select
from qcompile.passes import Pass, arrange, run_passes
from qcompile.passes.training import PinBatchNormRounding, TrainingPass
from qcompile.passes.training.blocks import is_open_layer, layer_paths
from qcompile.passes.training.quantize import detach_from_formulas
from qcompile.quantizers.calibration import activation_quantizers, calibrate


@dataclass(frozen=True)
class ApplyMethods(TrainingPass):
    """Each method's own passes: those that insert quantizers, branches and taps."""


STANDARD_PASSES = (PinBatchNormRounding(), ApplyMethods())


@torch.inference_mode(False)
@full_precision()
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
    `passes` are training passes, which run before the methods' own unless they are placed.
    """
    examples = _as_examples(example)
    methods = [_as_method(m) for m in ([method] if isinstance(method, str | Method) else method)]
    if not any("weight" in each.sites() for each in methods):
        methods[:0] = [_as_method(each.default_base) for each in methods if each.default_base]
    _check_one_update_rule(methods)
    steps = arrange(STANDARD_PASSES, passes)
    place = steps.index(ApplyMethods())
    quantizes = any(each.sites() for each in methods)
    net = trace(model, examples, open_layers=quantizes)
    modes = {path: module.training for path, module in net.named_modules()}
    if quantizes:
        hoist_layers(net)
    net = run_passes(net, steps[:place])
    _apply_methods(net, methods, getattr(model, "float_layers", None), skip)
    net = run_passes(net, steps[place + 1 :]).to(examples[0].device)
    _try_freezing(net, examples)
    if any(each.needs_loop for each in methods):
        net.register_forward_pre_hook(_warn_outside_a_loop)
    for path, module in net.named_modules():
        module.training = modes.get(path, model.training)
    return net


def _try_freezing(net: Network, examples: list[Tensor]) -> None:
    """What cannot be compiled should fail now, not after training."""
    quantizers = nn.ModuleList(activation_quantizers(net))
    if quantizers:
        learning = set(quantizers.modules())
        with preserved([m for m in all_modules(net) if m not in learning], examples[0].device):
            calibrate(net, [tuple(examples)])
    to_graph(net, check=True)
    for quantizer in activation_quantizers(net):
        quantizer.seen.zero_()  # the example may be noise, so real data starts afresh


def _warn_outside_a_loop(net: Network, inputs: object) -> None:
    if net.training and torch.is_grad_enabled() and not net.has_loop:
        names = " and ".join(str(method.name) for method in net.methods if method.needs_loop)
        warnings.warn(
            f"{names} will only act if qcompile.training.Loop takes the steps", stacklevel=6
        )


def _apply_methods(
    net: Network,
    methods: list[Method],
    float_layers: Sequence[str] | None,
    skip: Sequence[str] | None,
) -> None:
    layers = list(dict.fromkeys(path for node in net.graph.nodes for path in layer_paths(node)))
    outer = layers[:1] + layers[-1:] if float_layers is None else select(float_layers, layers)
    claims = assign_claims(methods, layers, outer, [skip] if isinstance(skip, str) else skip)
    for method, claim in zip(methods, claims, strict=True):
        _check_within_reach(net, {path for paths in claim.values() for path in paths})
        if method.needs_loop:  # it updates the weights itself, so they have to be parameters
            detach_from_formulas(net, claim.get("weight", ()))
    # Methods that claim nothing, and so only watch the network, see it in its final form.
    for method, claim in sorted(zip(methods, claims, strict=True), key=_attachment_order):
        method.attach(net, claim)
    net.methods = nn.ModuleList(methods)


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
        if not len(x) or not x.isfinite().all():
            raise QCompileError("an example must hold at least one sample, and no NaN or infinity")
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


def _check_within_reach(net: Network, claimed: set[str]) -> None:
    for node in net.graph.nodes:
        if not is_open_layer(node) and (inside := sorted(claimed & set(layer_paths(node)))):
            path = module_path(node)
            reason, source = net.meta["obstacles"].get(path, ("it is not part of the graph", ""))
            raise located(
                f"layer {inside[0]!r} cannot be quantized, since the code round it cannot be "
                f"traced: {reason}; move that into a module without layers, or skip the layer",
                path,
                source or node.meta.get("source", ""),
            )
