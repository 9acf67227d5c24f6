"""Leaves a single multiplication and addition between a layer's sums and their rounding."""

from dataclasses import dataclass, replace
from math import inf

import numpy as np

from qcompile.ir import Node, Shared, match, ops
from qcompile.passes.lowering.chains import evaluate_chain
from qcompile.passes.manager import LoweringPass


@dataclass(frozen=True)
class DropRoundedClips(LoweringPass):
    """round(affine(clip(x))) -> round(affine(x)), where the rounding's own range clips no less

    That is the usual ReLU before an unsigned quantizer. The affines beside it can then merge.
    """

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not (chain := match(node, ops.Round, ops.Affine, ops.Clip)):
            return None
        _, affine, clipped = chain
        clip = clipped.op
        assert isinstance(clip, ops.Clip) and isinstance(affine.op, ops.Affine)
        if shared(clipped) or not affine.op.is_rising:
            return None

        def codes_at(bound: float) -> np.ndarray:
            largest = np.finfo(np.float32).max
            with np.errstate(over="ignore"):
                return evaluate_chain(
                    [affine, node], np.clip(np.full(1, bound, np.float32), -largest, largest)
                )

        lo = -inf if np.array_equal(codes_at(clip.lo), codes_at(-inf)) else clip.lo
        hi = inf if np.array_equal(codes_at(clip.hi), codes_at(inf)) else clip.hi
        x = clipped.input
        if (lo, hi) != (-inf, inf):
            x = replace(clipped, op=ops.Clip(lo, hi))
        return node.on(affine.on(x))
