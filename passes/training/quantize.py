"""Puts quantizers on layers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, fx, nn

from qcompile.frontend.torch.hoisting import FunctionalLayer, adopt
from qcompile.frontend.torch.network import Network, called_module, has_hooks, located
from qcompile.frontend.torch.value import Value
from qcompile.ir import Node
from qcompile.passes.training.base import TrainingPass, calls_of, describe_like
from qcompile.quantizers import Accumulator, QuantizedLayer

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_backward_pre_hooks", "_backward_hooks", "_is_full_backward_hook"),
)


class ComputedLayer(QuantizedLayer):
    """Quantizes the weights that the model computes and hands to it in each call.

    Between calls, `weight` and `bias` hold the latest of them, without their history.
    """

    def __init__(self, layer: nn.Module, path: str) -> None:
        super().__init__(layer, path)
        for name in ("weight", "bias"):
            self.register_buffer(name, vars(self).pop(name), persistent=False)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:  # type: ignore[override]
        with self._given(weight, bias):
            return super().forward(x)

    def freeze(self, x: Value, weight: Tensor, bias: Tensor | None) -> Value | Node:  # type: ignore[override]
        with self._given(weight, bias):
            return super().freeze(x)

    @contextmanager
    def _given(self, weight: Tensor, bias: Tensor | None) -> Iterator[None]:
        self._buffers.update(weight=weight, bias=bias)
        try:
            yield
        finally:
            self._buffers.update(
                weight=weight.detach(), bias=None if bias is None else bias.detach()
            )


def _replace_layer(net: Network, path: str) -> QuantizedLayer:
    """The new layer keeps the hooks of the old, and whatever else was registered on it."""
    old, calls = net.get_submodule(path), calls_of(net, (path,))
    is_computed = isinstance(old, FunctionalLayer) and not isinstance(old.weight, nn.Parameter)
    layer = (ComputedLayer if is_computed else QuantizedLayer)(old, path)
    adopt(layer, old)
    vars(layer).update({table: vars(old)[table] for table in _HOOK_TABLES})
    net.add_submodule(path, layer)
    for node in calls:
        if "input" in node.kwargs:
            node.args, node.kwargs = (node.kwargs["input"],), {}
        if not layer.geometry.dimensions and len(node.meta.get("shape", ())) > 1:
            if has_hooks(old):
                raise located("a Linear over tokens cannot be quantized while it has hooks", path)
            _put_features_first(node)
    return layer


def _put_features_first(node: fx.Node) -> None:
    """A Linear's features are last, but quantizers take dimension 1. Freezing moves nothing."""
    graph, (x, *rest) = node.graph, node.args
    assert isinstance(x, fx.Node)
    with graph.inserting_before(node):
        before = graph.call_method("movedim", (x, -1, 1))
    with graph.inserting_after(node):
        after = graph.call_method("movedim", (node, 1, -1))
    describe_like(before, x)
    describe_like(after, node)
    node.replace_all_uses_with(after, lambda user: user is not after)
    node.args = (before, *rest)
    for moved in (before, node):
        *tokens, features = moved.meta["shape"]
        moved.meta["shape"] = (features, *tokens)


def detach_from_formulas(net: Network, paths: Iterable[str]) -> None:
    """Give each listed layer whose weights are computed a parameter of its own, of their value."""
    for node in calls_of(net, tuple(paths)):
        if isinstance(layer := called_module(node), FunctionalLayer):
            node.args = node.args[:1]
            for name in ("weight", "bias"):
                value = layer._buffers.pop(name)
                layer.register_parameter(name, None if value is None else nn.Parameter(value))
            layer._non_persistent_buffers_set.clear()


@dataclass(frozen=True)
class InsertQuantizers(TrainingPass):
    """Make each listed layer a `QuantizedLayer`, and fill its `slot` with what `make` returns."""

    paths: tuple[str, ...]
    slot: str  # "weight", "bias" or "input"
    make: Callable[[QuantizedLayer], nn.Module | None]

    def edit(self, net: Network) -> None:
        for path in self.paths:
            layer = net.get_submodule(path)
            if not isinstance(layer, QuantizedLayer):
                layer = _replace_layer(net, path)
            setattr(layer, f"{self.slot}_quantizer", self.make(layer))


@dataclass(frozen=True)
class InsertAccumulators(TrainingPass):
    """Give each listed `QuantizedLayer`, and its copies, the accumulator that `make` returns."""

    paths: tuple[str, ...]
    make: Callable[[QuantizedLayer], Accumulator | None]

    def edit(self, net: Network) -> None:
        for layer in list(net.modules()):
            if isinstance(layer, QuantizedLayer) and layer.path in self.paths:
                layer.accumulator = self.make(layer)
