"""Spares a true sign its level for zero, where no input can reach it."""

from dataclasses import dataclass

from qcompile.ir import Int, Node, Shared, ops
from qcompile.passes.manager import LoweringPass


@dataclass(frozen=True)
class DropUnreachedZero(LoweringPass):
    """threshold(integers) to -1, 0 and 1 -> to -1 and 1, if its two cuts are one in every channel

    The layer after it then needs one bit plane instead of two.
    """

    def rule(self, node: Node, shared: Shared) -> Node | None:
        op = node.op
        if not isinstance(op, ops.Threshold) or not isinstance(node.input.type.element, Int):
            return None
        if op.levels != (-1, 0, 1) or (op.cuts[:, 0] != op.cuts[:, 1]).any():
            return None
        return ops.Threshold(op.cuts[:, :1].copy(), (-1, 1), op.sign)(node.input)
