"""Finds the outputs of a network's blocks, and lets a method read them while it trains."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod
from typing import Any

from torch import Tensor, fx, nn

from qcompile.errors import QCompileError, unknown_name
from qcompile.frontend.torch.network import Network, lineage, module_path, op_name
from qcompile.frontend.torch.value import Value
from qcompile.passes.training.activations import is_rectifier
from qcompile.passes.training.base import TrainingPass, insert_module, tensor_inputs
from qcompile.passes.training.blocks import is_layer


class Tap(nn.Module):
    """Returns its input, and in training also keeps it for `take`. The frozen graph omits it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.onward_gradient, self.listens_in_eval = shape, 1.0, False
        self.held: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        if self.training or self.listens_in_eval:
            self.held = [x.clone()]  # the activation that follows may work in place
        return scale_gradient(x, self.onward_gradient)

    def take(self) -> Tensor:
        return self.held.pop()

    def freeze(self, x: Value) -> Value:
        return x

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "held": []}  # a tensor in mid-graph cannot be copied


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """The values of `x`, but the gradient that flows back through it is multiplied by `factor`."""
    if factor == 1 or not x.requires_grad:
        return x
    copy = x.clone()
    copy.register_hook(lambda gradient: gradient * factor)
    return copy


@dataclass(frozen=True)
class InsertTaps(TrainingPass):
    """Put a `Tap` after each node, and append it to `taps`."""

    nodes: tuple[fx.Node, ...]
    taps: list[Tap]

    def edit(self, net: Network) -> None:
        for node in self.nodes:
            self.taps.append(Tap(node.meta["shape"]))
            insert_module(net, node, self.taps[-1], f"{node.name}_tap")


def output_nodes(net: Network) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(net.graph.output_node().args, found.append)
    return found


def trunk_and_heads(net: Network) -> tuple[list[fx.Node], list[list[fx.Node]]]:
    """The nodes that all outputs share, and for each of several outputs the nodes of it alone."""
    outputs = output_nodes(net)
    feeds: dict[fx.Node, set[int]] = {}
    for node in reversed(net.graph.nodes):
        own = {index for index, output in enumerate(outputs) if output is node}
        feeds[node] = own.union(*(feeds[user] for user in node.users))
    trunk = [node for node in net.graph.nodes if len(feeds[node]) == len(outputs)]
    heads = [
        [node for node in net.graph.nodes if feeds[node] == {index}]
        for index in range(len(outputs))
    ]
    return trunk, heads if len(outputs) > 1 else []


def block_outputs(nodes: Sequence[fx.Node], globs: Sequence[str] = ()) -> list[fx.Node]:
    """The nodes among `nodes` at which blocks end.

    The blocks are the modules that match `globs`. Without globs they are the residual blocks, or
    in a plain network the layers. A block that no later layer reads is left out.
    """
    if globs:
        starts = _module_ends(nodes, globs)
    else:
        starts = list(filter(_is_residual_sum, nodes)) or list(filter(is_layer, nodes))
    ends = set(map(_after_activation, starts))
    return [node for node in nodes if node in ends and _precedes_a_layer(node)]


def with_stem(net: Network, ends: Sequence[fx.Node]) -> list[fx.Node]:
    """The blocks' ends, after that of the network's first layer if it is no block's last."""
    nodes = trunk_and_heads(net)[0]
    stem = [_after_activation(node) for node in filter(is_layer, nodes)][:1]
    return [node for node in nodes if node in ends or node in stem]


def before_activation(end: fx.Node) -> fx.Node:
    """What the ReLU at a block's end reads, where a negative value still has a gradient."""
    node = end
    while "pool" in op_name(node) and len(tensor_inputs(node)) == 1:
        (node,) = tensor_inputs(node)
    return tensor_inputs(node)[0] if is_rectifier(node) else end


def last_of_each_size(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The last node of each resolution."""
    return list({node.meta["shape"][1:]: node for node in nodes}.values())


def trunk_outputs(net: Network, globs: Sequence[str]) -> list[fx.Node]:
    if not (found := block_outputs(trunk_and_heads(net)[0], globs)):
        raise QCompileError("the network has no block to tap before its last layer")
    return found


def _module_ends(nodes: Sequence[fx.Node], globs: Sequence[str]) -> list[fx.Node]:
    lineages = {node: lineage(module_path(node)) for node in nodes if "shape" in node.meta}
    ends: dict[str | None, fx.Node] = {}
    for glob in globs:
        matches = {
            next((path for path in paths if fnmatchcase(path, glob)), None): node
            for node, paths in lineages.items()
        }
        matches.pop(None, None)
        if not matches:
            raise unknown_name(
                "module", glob, {path for paths in lineages.values() for path in paths}
            )
        ends |= matches
    return list(ends.values())


def _is_residual_sum(node: fx.Node) -> bool:
    shapes = [source.meta["shape"] for source in tensor_inputs(node)]
    return op_name(node) == "add" and "shape" in node.meta and shapes == [node.meta["shape"]] * 2


def _after_activation(node: fx.Node) -> fx.Node:
    """The last of the norms, activations and local pools that follow `node`."""
    while len(node.users) == 1:
        (user,) = node.users
        before, after = node.meta["shape"], user.meta.get("shape", ())
        keeps_map = len(before) == len(after) and (prod(after[1:]) > 1 or before == after)
        if not keeps_map or is_layer(user) or len(tensor_inputs(user)) > 1:
            break
        node = user
    return node


def _precedes_a_layer(node: fx.Node) -> bool:
    waiting, seen = list(node.users), set()
    while waiting:
        if is_layer(user := waiting.pop()):
            return True
        if user not in seen:
            seen.add(user)
            waiting += user.users
    return False
