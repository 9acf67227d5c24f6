"""Takes floats out from between integer layers."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir import Array, Int, Node, Shared, ops
from qcompile.ir.cuts import integer_cuts
from qcompile.passes.lowering.chains import QUANTIZERS, chain_to, evaluate_chain, is_monotonic
from qcompile.passes.manager import LoweringPass


@dataclass(frozen=True)
class IntegerThresholds(LoweringPass):
    """threshold(clip(affine(... integers))) -> threshold(integers)

    Rounding keeps a monotonic function monotonic, so the chain is a staircase over the integers'
    range. Its steps are found by bisecting it with the interpreter's own arithmetic; solving for
    them in floats would misplace ties. A channel that falls is compared by its negation, and one
    that is constant gets cuts at the ends of the range.
    """

    most_rounded_levels: int = 4  # beyond this, rounding is cheaper than comparing

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not isinstance(node.op, QUANTIZERS) or not is_monotonic(node.input):
            return None
        levels = node.type.levels
        if isinstance(node.op, ops.Round) and len(levels) > self.most_rounded_levels:
            return None
        chain = chain_to(node, lambda n: is_monotonic(n) and not isinstance(n.op, QUANTIZERS))
        source = chain[0].input
        if not isinstance(element := source.type.element, Int):
            return None

        def code(values: Array) -> Array:
            return evaluate_chain(chain, values.astype(np.int32))

        bound = max(-element.lo, element.hi)
        ends = np.full(node.type.channels, bound)
        sign = np.where(code(ends) < code(-ends), -1, 1).astype(np.int8)
        cuts = integer_cuts(lambda x: code(sign * x), (len(levels) - 1, len(ends)), -bound, bound)
        return ops.Threshold(cuts.T.astype(np.int32), levels, sign)(source)
