"""Recognises float tensors that hold only a few evenly spaced values, and gives their codes."""

from dataclasses import dataclass, replace

import numpy as np

from qcompile.ir import Array, Node, ops
from qcompile.ir.graph import ancestors
from qcompile.ir.types import MAX_LEVELS
from qcompile.passes.lowering.recognition.grids import TOLERANCE, evenly_spaced, step_of
from qcompile.passes.lowering.recognition.staircases import Formula, formulas_for

MOST_COMPARED = 4
"""With more levels than this, rounding is cheaper than comparing."""


@dataclass(frozen=True)
class Coded:
    """A float tensor that is `level * scale + offset`. The scale is positive."""

    codes: Node
    scale: float
    offset: float = 0.0

    @property
    def values(self) -> Array:
        return np.array(self.codes.type.levels) * self.scale + self.offset

    def decoded(self) -> Node:
        return ops.Affine(self.scale, self.offset)(ops.Decode()(self.codes))


@dataclass(frozen=True)
class _Grid:
    levels: Array
    scale: float
    offset: float

    @classmethod
    def holding(cls, values: Array) -> "_Grid | None":
        """With no offset where that can be, since padding is zero."""
        distinct = np.unique(values).astype(np.float64)
        if not 2 <= len(distinct) <= 2 * MAX_LEVELS or not np.isfinite(distinct).all():
            return None
        for offset in (0.0, float(distinct[0])):
            step = step_of(distinct - offset)
            if step and (levels := evenly_spaced(np.rint((distinct - offset) / step))) is not None:
                return cls(levels, step, offset)
        return None

    def indices(self, values: Array) -> Array:
        return np.searchsorted(self.levels, np.rint((values - self.offset) / self.scale))

    def codes_of(self, x: Node) -> Coded:
        """For a tensor whose values are known to lie on the grid."""
        if len(self.levels) > MOST_COMPARED and self.levels[1] - self.levels[0] == 1:
            steps = ops.Affine(1 / self.scale, -self.offset / self.scale)(x)
            codes = ops.Round(int(self.levels[0]), int(self.levels[-1]))(steps)
        else:
            cuts = (self.levels[1:] + self.levels[:-1]) / 2 * self.scale + self.offset
            codes = ops.Threshold(cuts[None].astype(np.float32), tuple(self.levels.tolist()))(x)
        return Coded(codes, self.scale, self.offset)


class Coder:
    """Finds the codes of tensors, and gives one tensor the same codes each time."""

    def __init__(self) -> None:
        self.found: dict[Node, Coded | None] = {}
        self.order: dict[Node, int] = {}

    def codes_of(self, node: Node) -> Coded | None:
        if node not in self.found:
            for earlier in list(ancestors([node], known=self.order)):
                self.order[earlier] = len(self.order)
            self.found[node] = self._find(node)
        return self.found[node]

    def _find(self, node: Node) -> Coded | None:
        if isinstance(node.op, ops.Pad | ops.Concat):
            return self._joined(node)
        if _moves_codes(node):
            source = self.codes_of(node.input)
            return source and replace(source, codes=node.on(source.codes))
        found = self._rescaled(node)
        explained = 1 if found else 0
        for formula in formulas_for(node, self.order):
            # An earlier step may rule out a level, as in sign(sign(x) + 0.5).
            if len(formula.stepping) > explained and (steps := formula.steps()):
                found, explained = _from_staircase(formula, *steps) or found, len(formula.stepping)
        return found

    def _rescaled(self, node: Node) -> Coded | None:
        """For one positive scale on codes that were just decoded or moved."""
        op = node.op
        if not isinstance(op, ops.Affine) or op.scale.size + op.shift.size > 2 or op.scale <= 0:
            return None
        scale, shift = op.scale.item(), op.shift.item()
        if isinstance(node.input.op, ops.Decode):  # a shift may make better levels, such as +-1
            return None if shift else Coded(node.input.input, scale)
        source = None if isinstance(node.input.op, ops.Elementwise) else self.codes_of(node.input)
        return source and Coded(source.codes, source.scale * scale, source.offset * scale + shift)

    def _joined(self, node: Node) -> Coded | None:
        """Only floats can be padded or joined, so the result is coded afresh."""
        parts = [part for source in node.inputs if (part := self.codes_of(source))]
        if len(parts) < len(node.inputs):
            return None
        padding = [node.op.value] if isinstance(node.op, ops.Pad) else []
        grid = _Grid.holding(np.concatenate([padding, *(part.values for part in parts)]))
        return grid.codes_of(node.on(*(part.decoded() for part in parts))) if grid else None


def _moves_codes(node: Node) -> bool:
    if isinstance(node.op, ops.Pooling):
        return not node.op.averages
    return isinstance(node.op, ops.Reshape | ops.Take | ops.Rearrange)


def _from_staircase(formula: Formula, starts: Array, values: Array) -> Coded | None:
    if (grid := _Grid.holding(values)) is None:
        return None
    indices = grid.indices(values)
    if len(grid.levels) > MOST_COMPARED and (rounded := _as_rounding(formula, starts, values)):
        return rounded
    falls = (np.diff(indices, axis=0) < 0).any(axis=0)
    if (falls & (np.diff(indices, axis=0) > 0).any(axis=0)).any():
        return grid.codes_of(formula.nodes[-1])  # no threshold on the source goes up and down

    # A falling channel is compared by its negation, where a step starts at what was its end.
    is_last = starts == starts[-1]
    ends = np.where(is_last, np.inf, np.nextafter(np.roll(starts, -1, 0), np.float32(-np.inf)))
    firsts = np.where(falls, -ends, np.where(starts == starts[0], -np.inf, starts))
    cuts = [
        np.where(indices >= index, firsts, np.inf).min(axis=0)
        for index in range(1, len(grid.levels))
    ]
    sign = np.where(falls, -1, 1).astype(np.int8)
    threshold = ops.Threshold(
        np.stack(cuts, axis=1).astype(np.float32), tuple(grid.levels.tolist()), sign
    )
    return Coded(threshold(formula.source), grid.scale, grid.offset)


def _as_rounding(formula: Formula, starts: Array, values: Array) -> Coded | None:
    """The staircase as a rounding with a range, if its one step is a rounding to the nearest."""
    stepping = [node for node in formula.nodes if isinstance(node.op, ops.Nearest | ops.Round)]
    if len(stepping) != 1 or len(starts) < 3 or (values != values[:, :1]).any():
        return None
    edges = np.stack([starts[1:], np.nextafter(starts[1:], np.float32(-np.inf))])
    after, before = (np.rint(formula.values(x, stepping[0].input)) for x in edges)
    lo, hi, heights = int(before[0, 0]), int(after[-1, 0]), values[:, 0].astype(np.float64)
    expected = np.arange(lo, hi + 1)
    if len(expected) != len(heights) or not (expected[1:] == after.T).all():
        return None
    scale = (heights[-1] - heights[0]) / (hi - lo)
    offset, allowed = heights[0] - lo * scale, TOLERANCE * np.abs(heights).max()
    is_even = (np.abs(expected * scale + offset - heights) <= allowed).all()
    if not (is_even and scale > 0 and (before == after - 1).all()):
        return None
    return Coded(ops.Round(lo, hi)(stepping[0].input), scale, offset * (abs(offset) > allowed))
