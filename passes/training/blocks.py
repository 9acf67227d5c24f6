"""Finds the blocks of any traced network."""

from dataclasses import dataclass

from torch import fx

from qcompile.frontend.torch.network import WEIGHTED, Network, called_module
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
        return [str(node.target) for node in self.nodes if is_layer(node)]


def is_layer(node: fx.Node) -> bool:
    return isinstance(called_module(node), (*WEIGHTED, QuantizedLayer))


def find_blocks(net: Network) -> list[Block]:
    """Cut the graph where a single tensor carries everything, before each stretch with weights."""
    nodes = [node for node in net.graph.nodes if node.op != "output"]
    position = {node: index for index, node in enumerate(net.graph.nodes)}
    blocks: list[Block] = []
    source, stretch, needed_until = None, [], 0
    for node in nodes:
        stretch.append(node)
        carries_all = "shape" in node.meta and needed_until <= position[node]
        if "shape" in node.meta or any("shape" in user.meta for user in node.users):
            reach = max((position[user] for user in node.users), default=0)
            needed_until = max(needed_until, reach if node.op != "get_attr" else 0)
        if not carries_all:
            continue
        if source is not None and any(map(is_layer, stretch)):
            blocks.append(Block(source, tuple(stretch)))
        elif blocks:
            blocks[-1] = Block(blocks[-1].source, (*blocks[-1].nodes, *stretch))
        source, stretch = node, []
    return blocks
