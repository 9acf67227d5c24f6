"""Finds the blocks of any traced network."""

from dataclasses import dataclass

from torch import fx

from qcompile.frontend.torch.hoisting import FunctionalLayer
from qcompile.frontend.torch.network import (
    LAYER_FUNCTIONS,
    WEIGHTED,
    Network,
    called_module,
    freezes_itself,
    is_standard,
    module_path,
    op_name,
)
from qcompile.quantizers import QuantizedLayer


@dataclass(frozen=True)
class Block:
    """A residual block, or a plain network's layer, with the weightless ops that follow it."""

    source: fx.Node  # the one tensor that enters
    nodes: tuple[fx.Node, ...]

    @property
    def output(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def layers(self) -> list[str]:
        return [path for node in self.nodes for path in layer_paths(node)]


def is_layer(node: fx.Node) -> bool:
    """True if the node applies weights: it is a layer, or Python code that has one inside."""
    return bool(layer_paths(node))


def layer_paths(node: fx.Node) -> tuple[str, ...]:
    if is_open_layer(node):
        return (str(node.target),)
    if op_name(node) in LAYER_FUNCTIONS and "shape" in node.meta:
        return (module_path(node) or node.name,)
    return node.meta.get("layers", ())


def is_open_layer(node: fx.Node) -> bool:
    """True for a layer that a method can quantize."""
    module = called_module(node)
    is_plain = isinstance(module, WEIGHTED) and is_standard(module) and not freezes_itself(module)
    return is_plain or isinstance(module, QuantizedLayer | FunctionalLayer)


def find_blocks(net: Network) -> list[Block]:
    """The network's blocks, in order.

    The graph is cut after each tensor that is the only one still needed, so that no shortcut
    crosses a cut. A stretch without layers joins the block before it.
    """
    nodes = [node for node in net.graph.nodes if node.op != "output"]
    position = {node: index for index, node in enumerate(net.graph.nodes)}
    blocks: list[Block] = []
    source, stretch, needed_until = None, [], 0
    for node in nodes:
        stretch.append(node)
        is_cut = "shape" in node.meta and needed_until <= position[node]
        if "shape" in node.meta or any("shape" in user.meta for user in node.users):
            last_use = max((position[user] for user in node.users), default=0)
            needed_until = max(needed_until, last_use if node.op != "get_attr" else 0)
        if not is_cut:
            continue
        if source is not None and any(map(is_layer, stretch)):
            blocks.append(Block(source, tuple(stretch)))
        elif blocks:
            blocks[-1] = Block(blocks[-1].source, (*blocks[-1].nodes, *stretch))
        source, stretch = node, []
    return blocks
