"""Replaces the ops that are defined in terms of others."""

from collections.abc import Container
from dataclasses import dataclass, field

from qcompile.ir import Graph, Node, Op, Shared, rewrite
from qcompile.ir.types import require
from qcompile.passes.manager import LoweringPass

MOST_ROUNDS = 16


@dataclass(frozen=True)
class Decompose(LoweringPass):
    """op(x) -> what the op's `decompose` returns, unless the op has a kernel of its own"""

    keep: Container[type[Op]] = field(default=(), repr=False)

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if type(node.op) in self.keep or (result := node.op.decompose(node)) is None:
            return None
        require(result.type == node.type, f"it decomposes into {result.type}, not {node.type}")
        return result

    def __call__(self, graph: Graph) -> Graph:
        # A decomposition may use ops that decompose in turn.
        for _ in range(MOST_ROUNDS):
            before, graph = graph, rewrite(graph, self.rule)
            if graph.nodes == before.nodes:
                break
        require(graph.nodes == before.nodes, "an op decomposes into itself")
        return graph
