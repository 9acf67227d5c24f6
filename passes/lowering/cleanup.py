"""Removes work that is not needed, or is done twice."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir import Graph, Node, Shared, ops, rewrite
from qcompile.ir.rewrite import prune
from qcompile.passes.manager import LoweringPass


@dataclass(frozen=True)
class RemoveDeadCode(LoweringPass):
    """Drop the nodes that no output depends on."""

    def __call__(self, graph: Graph) -> Graph:
        return prune(graph)


@dataclass(frozen=True)
class ShareDuplicates(LoweringPass):
    """Compute equal elementwise ops, pools and moves of the same inputs once."""

    def __call__(self, graph: Graph) -> Graph:
        first: dict[object, Node] = {}

        def rule(node: Node, shared: Shared) -> Node | None:
            if not isinstance(node.op, ops.Elementwise | ops.Pooling | ops.Rearrange):
                return None
            constants = tuple(
                (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
                for value in vars(node.op).values()
            )
            return first.setdefault((type(node.op), constants, node.inputs), node)

        return rewrite(graph, rule)
