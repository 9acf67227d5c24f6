"""Traces an ordinary model into a `Network` that behaves as the model does.

The model is recorded in both modes and at two batch sizes, and the recordings are merged. A module
whose code no graph can hold is kept whole: the network calls it, so its own Python runs. The result
is then checked against the model, and where they differ, more is kept whole.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from qcompile.errors import QCompileError, describe
from qcompile.frontend.torch import helpers
from qcompile.frontend.torch.constants import Constants
from qcompile.frontend.torch.merging import ModeMerger, follow_device, merge_batches
from qcompile.frontend.torch.network import (
    LAYER_FUNCTIONS,
    Network,
    called_module,
    freezes_itself,
    is_standard,
    lineage,
    located,
    op_name,
    remove_dead_code,
)
from qcompile.frontend.torch.precision import full_precision
from qcompile.frontend.torch.probes import noise
from qcompile.frontend.torch.recorder import Recorder
from qcompile.frontend.torch.recording import Obstacle, Recording
from qcompile.frontend.torch.state import copy_model, preserved, same_random_numbers
from qcompile.frontend.torch.stored_order import parameter_order
from qcompile.frontend.torch.trace_check import Difference, TraceCheck
from qcompile.frontend.torch.watcher import line_of

BATCH_SIZES = 2, 5
"""Three apart, so that `len(x) // 2` is neither constant nor a whole multiple."""


@torch.inference_mode(False)
@torch.enable_grad()
@full_precision()
def trace(model: nn.Module, examples: Sequence[Tensor], open_layers: bool = True) -> Network:
    """A copy of `model` as a graph, for samples shaped like `examples`.

    Without `open_layers`, the user's own layers and quantizers are kept whole.
    """
    model = _ready_to_run(model, examples)
    tracer, check = _Tracer(copy_model(model), examples, open_layers), TraceCheck(model, examples)
    while difference := check.first_difference(net := tracer.trace()):
        if "" in tracer.whole:
            raise located(
                f"a copy of the model disagrees with the model: {difference.probe}, "
                f"{difference.what}; it may keep state outside itself, or hold a function that "
                "is bound to the original",
                difference.path,
            )
        tracer.keep_whole(tracer.explain(difference))
    remove_dead_code(net)
    return net


def _ready_to_run(model: nn.Module, examples: Sequence[Tensor]) -> nn.Module:
    """The model, or if it has lazy modules, a copy in which they have their parameters."""
    model = getattr(model, "_orig_mod", model)  # from inside torch.compile's wrapper
    if isinstance(model, Network):  # its quantizers stay, but its methods' training is over
        model = copy.deepcopy(model)
        model._modules.pop("methods", None)
        model.has_loop = True
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise located("TorchScript cannot be traced; use the module that it came from", path)
    if not any(isinstance(module, LazyModuleMixin) for module in model.modules()):
        return model
    model = copy_model(model)
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad(), same_random_numbers(examples[0].device):
        try:
            model.eval()(*(x.clone() for x in examples))
        except Exception as error:
            raise located(f"the example fails: {describe(error)}", "") from error
    for module, mode in modes.items():
        module.training = mode
    if unused := [k for k, x in model.named_parameters() if nn.parameter.is_lazy(x)]:
        raise QCompileError(f"the lazy parameter {unused[0]} is not used in eval mode; remove it")
    return model


def _renamed(graph: fx.Graph) -> fx.Graph:
    """Each node named for what it has become, such as `add` for `add_`. Passes name modules so."""
    renamed, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = renamed.create_node(node.op, node.target, args, kwargs)
        copies[node].meta = node.meta
    return renamed


class _Tracer:
    def __init__(self, model: nn.Module, examples: Sequence[Tensor], open_layers: bool) -> None:
        self.model, self.examples, self.open_layers = model, examples, open_layers
        self.shapes, self.device = [tuple(x.shape[1:]) for x in examples], examples[0].device
        self.constants = Constants()
        self.obstacles: dict[str, Obstacle] = {}
        self.order: list[str] | None = None
        modules = dict(model.named_modules())
        self.whole = {path for path, module in modules.items() if freezes_itself(module)}
        self.whole |= {path for path, module in modules.items() if path and is_standard(module)}
        hooked = (path for path, m in modules.items() if m._backward_hooks or m._backward_pre_hooks)
        self.keep_whole(
            {p: Obstacle("it has a backward hook") for p in hooked if p not in self.whole}
        )

    def keep_whole(self, obstacles: dict[str, Obstacle]) -> bool:
        """Returns whether that changes anything."""
        new = {path: obstacle for path, obstacle in obstacles.items() if path not in self.whole}
        self.obstacles |= new
        self.whole |= set(new)
        return bool(new)

    def trace(self) -> Network:
        while (graph := self._try_to_trace()) is None:
            pass
        follow_device(graph, self.device)
        net = Network.around(self.model, _renamed(graph), self.constants.by_name)
        net.meta["input_shapes"], net.meta["parameter_order"] = self.shapes, self.order
        net.meta["metadata"] = dict(getattr(self.model, "graph_metadata", {}))
        net.meta["runs_python"] = any(
            "layers" in node.meta and not is_standard(called_module(node))
            for node in net.graph.nodes
        )
        net.meta["obstacles"] = {path: tuple(why) for path, why in self.obstacles.items()}
        return net

    def explain(self, difference: Difference) -> dict[str, Obstacle]:
        """The module to blame, found by recording the inputs that showed the difference."""
        inputs, training, _ = difference.probe
        batch = next(size for size in BATCH_SIZES if size != len(inputs[0]))
        usual = self._record(self._noise(batch), training)
        if usual and (odd := self._record([x.clone() for x in inputs], training)):
            merge_batches(usual, odd, (batch, len(inputs[0])))
            if new := {p: why for p, why in usual.obstacles.items() if p not in self.whole}:
                return new
        if usual and (stateful := usual.assigners - self.whole):
            return dict.fromkeys(stateful, Obstacle("it keeps state between calls"))
        suspects = [path for path in ["", *lineage(difference.path)] if path not in self.whole]
        return {suspects[-1]: Obstacle(f"once traced, {difference.probe}, {difference.what}")}

    def _try_to_trace(self) -> fx.Graph | None:
        """The merged graph, or None if more modules turned out to need keeping whole."""
        count = len(self.whole)
        in_eval, in_training = self._record_any_batch(False), self._record_any_batch(True)
        if in_eval is None:
            return None
        self.order = self.order or parameter_order(in_eval.graph)
        self.keep_whole(in_eval.obstacles)
        if not self.open_layers:
            self.whole |= self._own_layers(in_eval.graph)
        if in_training is not None:
            self.keep_whole(in_training.obstacles)
            merger = ModeMerger(in_eval, in_training, self._switching_modules(), self.constants)
            for node in filter(self._leaves_a_mark, merger.merge()):
                callers = [path for path in node.meta["callers"] if path not in self.whole]
                obstacle = Obstacle("it changes its state in eval mode only", node.meta["source"])
                self.keep_whole({callers[-1]: obstacle} if callers else {})
        return in_eval.graph if len(self.whole) == count else None

    def _record_any_batch(self, training: bool) -> Recording | None:
        small = self._record(self._noise(BATCH_SIZES[0]), training)
        if small is None or not small.may_depend_on_batch:
            return small
        if (large := self._record(self._noise(BATCH_SIZES[1]), training)) is None:
            return None
        merge_batches(small, large, BATCH_SIZES)
        return small

    def _record(self, inputs: list[Tensor], training: bool) -> Recording | None:
        """None if the model cannot run in training mode, or cannot run while it is recorded."""
        with preserved(self.model.modules(), self.device):
            self.model.train() if training else self.model.eval()
            recorder = Recorder(self.model, self.whole, self.constants)
            try:
                return recorder.record(inputs)
            except Exception as error:
                failure, path = error, recorder.failed_in or ""
        if self._runs(self._noise(len(inputs[0])), training):
            obstacle = Obstacle(f"it fails when traced: {describe(failure)}", line_of(failure))
            suspects = [p for p in ["", *lineage(path)] if p not in self.whole]
            if suspects and self.keep_whole({suspects[-1]: obstacle}):
                return None
        elif training:
            return None
        raise located(self._describe(failure, len(inputs[0])), path, line_of(failure)) from failure

    def _runs(self, inputs: Sequence[Tensor], training: bool) -> bool:
        with preserved(self.model.modules(), self.device), torch.set_grad_enabled(training):
            try:
                (self.model.train() if training else self.model.eval())(*inputs)
            except Exception:
                return False
        return True

    def _describe(self, error: Exception, batch: int) -> str:
        if self._runs([x.clone() for x in self.examples], training=False):
            return f"the model runs on the example, but fails on a batch of {batch}: {error}"
        shapes = " and ".join(str(tuple(x.shape)) for x in self.examples)
        return f"input {shapes} fails: {error}"

    def _noise(self, batch: int) -> list[Tensor]:
        return noise(self.shapes, [1] * batch, self.device)

    def _switching_modules(self) -> set[str]:
        """The paths of the modules that `train()` does not hold in one mode."""
        modules = dict(self.model.named_modules())
        with preserved(modules.values(), self.device):
            self.model.train()
            training = {path for path, module in modules.items() if module.training}
            self.model.eval()
            return {path for path in training if not modules[path].training}

    def _own_layers(self, graph: fx.Graph) -> set[str]:
        """The modules that apply weights or an autograd function, and hold no standard layer."""
        own = {
            node.meta["path"]
            for node in graph.nodes
            if node.target is helpers.apply or op_name(node) in LAYER_FUNCTIONS
        }
        calls = graph.find_nodes(op="call_module")
        return own - {
            "",
            *(p for node in calls if node.meta["layers"] for p in node.meta["callers"]),
        }

    def _leaves_a_mark(self, node: fx.Node) -> bool:
        is_call = node.op == "call_module"
        is_norm = is_call and isinstance(self.model.get_submodule(str(node.target)), _BatchNorm)
        return is_norm or bool(node.meta.get("has_effect"))
