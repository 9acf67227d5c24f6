"""Fits a float network's activation functions to binary layers."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from qcompile.frontend.torch import helpers
from qcompile.frontend.torch.network import Network, called_module, located, module_path, op_name
from qcompile.frontend.torch.rearranging import REARRANGEMENTS
from qcompile.passes.training.base import TrainingPass, calls_of, insert_module, tensor_inputs
from qcompile.quantizers import QuantizedLayer
from qcompile.quantizers.base import per_channel

_RECTIFIERS = {"relu", "relu6", "sigmoid", "hardsigmoid"}
_CLAMPS = {"hardtanh": "min_val", "clamp": "min", "clip": "min", "clamp_min": "min"}
_KEEP_SIGN = REARRANGEMENTS | {
    *("contiguous", "clone", "detach", "float", "to", "type_as"),
    *("cat", "concat", "concatenate", "pad", "interpolate", "mean", "sum", "amax"),
    *("add", "mul", "truediv", "div", "dropout", "dropout1d", "dropout2d"),
}
_MODE_HELPERS = (helpers.call_if, helpers.choose)


@dataclass(frozen=True)
class BypassRectifiers(TrainingPass):
    """Feed each layer with signed inputs from before the ReLU that would make every sign +1.

    Pooling, reshaping and joins between the two are repeated on the unrectified value. Other
    readers of the ReLU keep it.
    """

    def edit(self, net: Network) -> None:
        unrectified: dict[fx.Node, fx.Node] = {}
        hidden: dict[fx.Node, fx.Node] = {}  # rectified by a node that cannot be bypassed
        for node in list(net.graph.nodes):
            sources = _data_inputs(node)
            if _takes_signs(node):
                if sources[0] in hidden:
                    raise _all_signs_positive(node, hidden[sources[0]])
                node.replace_input_with(sources[0], unrectified.get(sources[0], sources[0]))
            elif is_rectifier(node) and not node.meta.get("has_effect"):
                unrectified[node] = unrectified.get(sources[0], sources[0])
            elif _keeps_sign(node) and _stays_rectified(node, unrectified):
                # In a product, the first factor takes the sign and the rest stay gates.
                swapped = sources[:1] if op_name(node) == "mul" else node.all_input_nodes
                mapping = {source: unrectified.get(source, source) for source in swapped}
                with net.graph.inserting_after(node):
                    unrectified[node] = _copy(node, mapping)
            elif _keeps_sign(node) and _stays_rectified(node, hidden):
                hidden[node] = next(hidden[x] for x in node.all_input_nodes if x in hidden)
            elif is_rectifier(node) or node.meta.get("nonnegative"):
                hidden[node] = node


def _takes_signs(node: fx.Node) -> bool:
    layer = called_module(node)
    quantizer = layer.input_quantizer if isinstance(layer, QuantizedLayer) else None
    return quantizer is not None and quantizer.signed


def _all_signs_positive(layer: fx.Node, rectifier: fx.Node) -> Exception:
    return located(
        f"every sign that layer {layer.target!r} takes would be +1, since its input comes from "
        "code that never gives a negative value and cannot be bypassed; move the ReLU out of that "
        "code, or keep the layer in float",
        module_path(rectifier),
        rectifier.meta.get("source", ""),
    )


def _copy(node: fx.Node, mapping: dict[fx.Node, fx.Node]) -> fx.Node:
    duplicate = node.graph.node_copy(node, lambda source: mapping.get(source, source))
    duplicate.meta["has_effect"] = False  # the original has it
    return duplicate


def _data_inputs(node: fx.Node) -> list[fx.Node]:
    """Those that may be data. A user's pass need not give its nodes a shape."""
    return [x for x in node.all_input_nodes if x.op != "get_attr" and op_name(x) != "size"]


def is_rectifier(node: fx.Node) -> bool:
    name = op_name(node).removesuffix("_")
    if not _data_inputs(node):
        return False
    if name in _CLAMPS:
        lower = node.args[1] if len(node.args) > 1 else node.kwargs.get(_CLAMPS[name])
        return isinstance(lower, int | float) and lower >= 0
    return name in _RECTIFIERS


def _keeps_sign(node: fx.Node) -> bool:
    if isinstance(called_module(node), _DropoutNd) or node.target in _MODE_HELPERS:
        return True
    if node.meta.get("nonnegative"):  # Python code, such as a hook, that gave no negative value
        return not node.meta["layers"]
    return op_name(node) in _KEEP_SIGN or "pool" in op_name(node)


def _stays_rectified(node: fx.Node, rectified: Container[fx.Node]) -> bool:
    """True if an op that keeps signs gives no negative value, in all or some of its channels."""
    sources = _data_inputs(node)
    if op_name(node) in ("cat", "concat", "concatenate") or node.target is helpers.call_if:
        return any(source in rectified for source in sources)
    if node.target is helpers.choose:
        return isinstance(in_eval := node.args[2], fx.Node) and in_eval in rectified
    if op_name(node) in ("add", "mul", "truediv", "div"):
        constants = [value for value in node.args if isinstance(value, int | float)]
        return all(x in rectified for x in node.all_input_nodes) and min(constants, default=0) >= 0
    return bool(sources) and sources[0] in rectified


class ShiftedPReLU(nn.Module):
    """`PReLU(x - knee) + lift`, with all three learned for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.knee = nn.Parameter(torch.zeros(channels))
        self.slope = nn.Parameter(torch.full((channels,), 0.25))
        self.lift = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        knee, lift = (per_channel(shift, x).to(x.dtype) for shift in (self.knee, self.lift))
        return functional.prelu(x - knee, self.slope.to(x.dtype)) + lift


@dataclass(frozen=True)
class InsertShiftedPReLU(TrainingPass):
    """End each listed layer with a `ShiftedPReLU`, after its BatchNorm and shortcut.

    A ReLU in that place is replaced. A layer that gives the network's output is left alone.
    """

    paths: tuple[str, ...]

    def edit(self, net: Network) -> None:
        for end in dict.fromkeys(map(_end_of_layer, calls_of(net, self.paths))):
            if any(user.op == "output" for user in end.users):
                continue
            activation = ShiftedPReLU(end.meta["shape"][0])
            node = insert_module(net, end, activation, f"{end.name}_prelu")
            for user in filter(is_rectifier, list(node.users)):
                user.replace_all_uses_with(node)


def _end_of_layer(node: fx.Node) -> fx.Node:
    while len(node.users) == 1:
        (user,) = node.users
        shortcut = op_name(user) == "add" and len(tensor_inputs(user)) == 2
        is_norm = isinstance(called_module(user), _BatchNorm) or op_name(user) == "batch_norm"
        if not (shortcut or is_norm or "pool" in op_name(user)):
            break
        node = user
    return node
