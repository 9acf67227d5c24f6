"""Folds per-channel scales and shifts together.

None moves into the convolution after it: a shift there would wrongly apply to the padding.
"""

from dataclasses import dataclass, replace

import numpy as np

from qcompile.ir import F32, Node, Shared, ops
from qcompile.passes.manager import LoweringPass


@dataclass(frozen=True)
class FoldBatchNorm(LoweringPass):
    """batchnorm(x) -> affine(x)"""

    def rule(self, node: Node, shared: Shared) -> Node | None:
        return node.op.decompose(node) if isinstance(node.op, ops.BatchNorm) else None


@dataclass(frozen=True)
class MergeAffines(LoweringPass):
    """affine(affine(x)) -> affine(x), and an affine that changes nothing -> x"""

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not isinstance(outer := node.op, ops.Affine):
            return None
        x = node.input
        if isinstance(inner := x.op, ops.Affine) and not shared(x):
            scale = outer.scale.astype(np.float64)
            outer, x = ops.Affine(inner.scale * scale, inner.shift * scale + outer.shift), x.input
        is_identity = (outer.scale == 1).all() and not outer.shift.any() and x.type.element == F32
        return x if is_identity else outer(x)


@dataclass(frozen=True)
class FoldScales(LoweringPass):
    """affine(conv(x)) -> the scale in the float weights, and the shift alone after them"""

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not isinstance(affine := node.op, ops.Affine) or shared(conv := node.input):
            return None
        if not (isinstance(conv.op, ops.Conv) and isinstance(conv.op.weight, np.ndarray)):
            return None
        weight = conv.op.weight * affine.scale.reshape(-1, 1, 1, 1)
        scaled = replace(conv, op=replace(conv.op, weight=weight))
        return ops.Affine(shift=affine.shift)(scaled) if affine.shift.any() else scaled
