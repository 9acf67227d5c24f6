"""Replaces the floats between quantized layers with integers, for a core that has no FPU."""

from dataclasses import dataclass, replace
from math import floor, inf, log2

import numpy as np

from qcompile.ir import F32, Array, Int, Node, Shared, ops
from qcompile.passes.lowering.thresholds import IntegerThresholds
from qcompile.passes.manager import LoweringPass

ROOM = 2**29
"""The largest fixed-point value. Two of them still add up within an int32."""
MOST_FRACTION_BITS = 40


@dataclass(frozen=True)
class _Scaled:
    """Real values, as `integers * scale + shift`."""

    integers: Node
    scale: Array
    shift: Array

    @classmethod
    def of(cls, node: Node) -> "_Scaled | None":
        if isinstance(node.type.element, Int):
            return cls(node, np.ones(1), np.zeros(1))
        if not isinstance(op := node.op, ops.Affine) or not (inner := cls.of(node.input)):
            return None
        return cls(inner.integers, inner.scale * op.scale, inner.shift * op.scale + op.shift)

    def fraction_bits(self, room: float = ROOM) -> int:
        """The most with which every value stays within `room`."""
        element = self.integers.type.element
        assert isinstance(element, Int)
        largest = max(-element.lo, element.hi, 1) * np.abs(self.scale) + np.abs(self.shift)
        return min(floor(log2(room / max(largest.max(), 1e-30))), MOST_FRACTION_BITS)

    def fixed(self, bits: int, lo: float = -inf, hi: float = inf) -> Node:
        """The values, held to [lo, hi], as integers with so many bits after the point."""
        scale = self.scale * 2.0**bits
        shift = int(np.clip(floor(log2(2**30 / max(np.abs(scale).max(), 1e-30))), 0, 62))
        multiplier, offset = (
            np.rint(x).astype(np.int32) for x in (scale * 2.0**shift, self.shift * 2.0**bits)
        )
        op = ops.Rescale(multiplier, shift, offset, 0, 0)
        reached = np.array(op.unclipped_range(self.integers.type))
        bounds = np.clip(np.array([lo, hi]) * 2.0**bits, -ROOM * 2, ROOM * 2)
        least, most = np.rint(np.clip(reached, *bounds))
        return replace(op, lo=int(least), hi=int(most))(self.integers)


def _real(integers: Node, bits: int) -> Node:
    return ops.Affine(2.0**-bits)(integers)


@dataclass(frozen=True)
class FixedPoint(LoweringPass):
    """op(affine(integers)) -> affine(op(rescale(integers))), until a quantizer takes the affine

    It covers clips, leaky slopes, sums and pools. Whatever else works on floats stays as it is.
    """

    tolerance = 0.05  # a value within rounding of a cut may get the other code

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not node.inputs or any(x.type.element != F32 for x in node.inputs):
            return None
        sources = [source for source in map(_Scaled.of, node.inputs) if source]
        if len(sources) < len(node.inputs):
            return None
        x, bits = sources[0], min(source.fraction_bits() for source in sources)
        match op := node.op:
            case ops.Round() | ops.Threshold():
                return IntegerThresholds().rule(node, shared) or _rounded(node, x, bits)
            case ops.Clip():
                return _real(x.fixed(bits, op.lo, op.hi), bits)
            case ops.Leaky():
                above, below = (_real(x.fixed(bits, *side), bits) for side in ((0, inf), (-inf, 0)))
                return self.rule(ops.Add()(above, ops.Affine(op.slope)(below)), shared)
            case ops.Add() if node.inputs[0].type.shape == node.inputs[1].type.shape:
                return _real(op(*(source.fixed(bits) for source in sources)), bits)
            case ops.Pooling():
                bits = x.fraction_bits(ROOM / op.most_inputs(node.input.type))
                return _real(node.on(x.fixed(bits)), bits)
        return None


def _rounded(node: Node, x: _Scaled, bits: int) -> Node | None:
    if not isinstance(op := node.op, ops.Round) or bits < 1:
        return None
    one, zero = np.ones(1, np.int32), np.zeros(1, np.int32)
    return node.on(ops.Rescale(one, bits, zero, op.lo, op.hi)(x.fixed(bits)))
