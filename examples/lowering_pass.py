"""A lowering pass: qcompile build --pass examples/lowering_pass.py:MergeClips --check-passes"""

from dataclasses import dataclass

from qcompile.ir import Node, Shared, match, ops
from qcompile.passes import LoweringPass


@dataclass(frozen=True)
class MergeClips(LoweringPass):
    """clip(clip(x)) -> clip(x), as when a ReLU feeds a Hardtanh"""

    even_if_shared: bool = False

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not (chain := match(node, ops.Clip, ops.Clip)):
            return None
        outer, inner = chain
        if shared(inner) and not self.even_if_shared:  # it would have to be computed anyway
            return None
        lo, hi = (min(max(end, outer.op.lo), outer.op.hi) for end in (inner.op.lo, inner.op.hi))
        return ops.Clip(lo, hi)(inner.input)
