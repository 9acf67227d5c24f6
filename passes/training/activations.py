"""Fits a float network's activation functions to binary layers."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from qcompile.frontend.torch.converters.movement import REARRANGEMENTS
from qcompile.frontend.torch.hoisting import ModeFollower
from qcompile.frontend.torch.network import Network, called_module, op_name
from qcompile.passes.training.base import TrainingPass, calls_of, insert_module, tensor_inputs
from qcompile.quantizers import QuantizedLayer
from qcompile.quantizers.base import per_channel

_RECTIFIERS = {"relu", "relu6", "sigmoid", "hardsigmoid"}
_CLAMPS = {"hardtanh": "min_val", "clamp": "min", "clip": "min", "clamp_min": "min"}
_KEEP_SIGN = REARRANGEMENTS | {
    *("flatten", "unflatten", "reshape", "squeeze", "unsqueeze", "contiguous", "clone"),
    *("cat", "concat", "concatenate", "pad", "interpolate", "mean", "sum", "amax"),
    *("add", "mul", "truediv", "div", "dropout"),
}


@dataclass(frozen=True)
class BypassRectifiers(TrainingPass):
    """Feed each layer with signed inputs from before the ReLU that would make every sign +1.

    Pooling, reshaping and joins between the two are repeated on the unrectified value. Other
    readers of the ReLU keep it.
    """

    def edit(self, net: Network) -> None:
        rectified: set[fx.Node] = set()
        unrectified: dict[fx.Node, fx.Node] = {}
        for node in list(net.graph.nodes):
            sources = node.all_input_nodes
            layer = called_module(node)
            if _is_rectifier(node):
                rectified.add(node)
                unrectified[node] = unrectified.get(sources[0], sources[0])
            elif _keeps_sign(node) and _inherits(node, rectified):
                rectified.add(node)
                # In a product, the first factor takes the sign and the rest stay gates.
                swapped = sources[:1] if op_name(node) == "mul" else sources
                mapping = {source: unrectified.get(source, source) for source in swapped}
                with net.graph.inserting_after(node):
                    unrectified[node] = _copy(node, mapping)
            elif (
                isinstance(layer, QuantizedLayer)
                and layer.input_quantizer
                and layer.input_quantizer.signed
                and sources[0] in rectified
            ):
                node.replace_input_with(sources[0], unrectified[sources[0]])


def _copy(node: fx.Node, mapping: dict[fx.Node, fx.Node]) -> fx.Node:
    return node.graph.node_copy(node, lambda source: mapping.get(source, source))


def _is_rectifier(node: fx.Node) -> bool:
    name = op_name(node)
    if name in _CLAMPS:
        lower = node.args[1] if len(node.args) > 1 else node.kwargs.get(_CLAMPS[name])
        return isinstance(lower, int | float) and lower >= 0
    return name in _RECTIFIERS


def _keeps_sign(node: fx.Node) -> bool:
    if isinstance(called_module(node), _DropoutNd | ModeFollower):
        return True
    return op_name(node) in _KEEP_SIGN or "pool" in op_name(node)


def _inherits(node: fx.Node, rectified: set[fx.Node]) -> bool:
    """Whether a sign-keeping op is as blind as its inputs: wholly, or in some joined channels."""
    sources = [source for source in node.all_input_nodes if op_name(source) != "size"]
    if op_name(node) in ("cat", "concat", "concatenate"):
        return any(source in rectified for source in sources)
    if op_name(node) in ("add", "mul", "truediv", "div"):
        constants = [value for value in node.args if isinstance(value, int | float)]
        return rectified.issuperset(sources) and all(value >= 0 for value in constants)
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
            for user in filter(_is_rectifier, list(node.users)):
                user.replace_all_uses_with(node)


def _end_of_layer(node: fx.Node) -> fx.Node:
    while len(node.users) == 1:
        (user,) = node.users
        shortcut = op_name(user) == "add" and len(tensor_inputs(user)) == 2
        if not (shortcut or "pool" in op_name(user) or isinstance(called_module(user), _BatchNorm)):
            break
        node = user
    return node
