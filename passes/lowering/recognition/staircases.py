"""Proves that some elementwise ops on one tensor are a staircase, and finds its steps.

The proof is by interval arithmetic. Where the bounds of the result over an interval of inputs
coincide, the function is constant there; any other interval is halved and tried again. A staircase
soon leaves only the intervals round its steps, while anything else leaves ever more.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from qcompile.ir import F32, Array, Node, ops
from qcompile.ir.types import MAX_LEVELS

STEPPING = (ops.Threshold, ops.Round, ops.Nearest, ops.Floor)
MOST_NODES = 48
LARGEST_INPUT = np.float32(1e18)
"""A square of it is still finite. Beyond it the first and the last step are taken to go on."""

_EXTREME_AT_CORNERS = (
    *(ops.Add, ops.Multiply, ops.Maximum, ops.Select, ops.Decode, ops.Leaky),
    *(ops.Threshold, ops.Sigmoid, ops.Exp, ops.Erf),
)
"""With the monotonic ops, those whose extremes over intervals lie at their ends or at zero."""


@dataclass(frozen=True)
class Formula:
    """Elementwise `nodes`, in execution order, that depend on `source` alone."""

    source: Node
    nodes: tuple[Node, ...]

    @property
    def stepping(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, STEPPING)]

    def values(self, x: Array, node: Node | None = None) -> Array:
        """The result, or an earlier node's, for inputs [count, channels]."""
        return self._bounds(x, x)[node or self.nodes[-1]][0]

    def steps(self) -> tuple[Array, Array] | None:
        """Where each step starts, and its value; or None if it is no staircase.

        Both are [steps, 1 or channels]. A channel with fewer steps than another repeats its last.
        """
        width = self.values(np.zeros((1, 1), np.float32)).shape[1]
        low, high = (np.full((1, width), _rank(end)) for end in (-LARGEST_INPUT, LARGEST_INPUT))
        is_open, starts = np.ones((1, width), bool), []
        while is_open.any():
            if len(low) > 4 * MAX_LEVELS:
                return None
            least, most = self._bounds(_float(low), _float(high))[self.nodes[-1]]
            is_flat = is_open & (least == most)
            if (is_open & ~is_flat & (low == high)).any():
                return None  # NaN
            starts.append(np.where(is_flat, low, _rank(LARGEST_INPUT)))
            is_open, low, high = _compacted(is_open & ~is_flat, low, high)
            middle = (low + high) // 2
            low, high = np.vstack([low, np.minimum(middle + 1, high)]), np.vstack([middle, high])
            is_open = np.vstack([is_open, is_open])

        x = _float(np.sort(np.vstack(starts), axis=0))
        y = np.broadcast_to(self.values(x), x.shape)
        is_step, x, y = _compacted(np.vstack([np.ones((1, width), bool), y[1:] != y[:-1]]), x, y)
        last = np.maximum.accumulate(np.arange(len(x))[:, None] * is_step, axis=0)
        return np.take_along_axis(x, last, 0), np.take_along_axis(y, last, 0)

    @np.errstate(all="ignore")
    def _bounds(self, low: Array, high: Array) -> dict[Node, tuple[Array, Array]]:
        bounds = {self.source: (low, high)}
        for node in self.nodes:
            if isinstance(node.op, ops.Constant):
                bounds[node] = (node.op.values[0],) * 2
                continue
            points = [bounds[source][: 1 if low is high else 2] for source in node.inputs]
            if isinstance(node.op, ops.Leaky) and low is not high:
                points = [(*points[0], np.clip(np.float32(0), *points[0]))]
            results = [_evaluate(node, corner) for corner in product(*points)]
            bounds[node] = reduce(np.minimum, results), reduce(np.maximum, results)
        return bounds


def formulas_for(last: Node, order: Mapping[Node, int]) -> Iterator[Formula]:
    """Those that end in `last` and have a step in them, from the shortest on."""
    inside: list[Node] = []
    frontier = {last}
    while frontier and len(inside) < MOST_NODES:
        node = max(frontier, key=lambda x: (isinstance(x.op, ops.Constant), order[x]))
        if not _has_bounds(node):
            return
        inside.append(node)
        frontier = (frontier | set(node.inputs)) - set(inside)
        if len(frontier) == 1 and any(isinstance(x.op, STEPPING) for x in inside):
            (source,) = frontier
            if source.type.element == F32 and source.type.shape == last.type.shape:
                yield Formula(source, tuple(sorted(inside, key=order.__getitem__)))


def _has_bounds(node: Node) -> bool:
    if isinstance(node.op, ops.Constant):
        return node.type.pixels == 1
    is_monotonic = isinstance(node.op, ops.Elementwise) and node.op.is_monotonic
    return is_monotonic or isinstance(node.op, _EXTREME_AT_CORNERS)


def _evaluate(node: Node, inputs: tuple[Array, ...]) -> Array:
    if isinstance(node.op, ops.Threshold):  # it does not broadcast its input
        width = max(len(node.op.cuts), len(node.op.sign), inputs[0].shape[1])
        inputs = (np.broadcast_to(inputs[0], (len(inputs[0]), width)),)
    return node.op.evaluate(node, *inputs)


def _compacted(keep: Array, *tables: Array) -> list[Array]:
    """`keep` and the tables, with each column's kept rows first, and no row that none keeps."""
    rows = np.argsort(~keep, axis=0, kind="stable")[: keep.sum(axis=0).max()]
    return [np.take_along_axis(table, rows, 0) for table in (keep, *tables)]


def _rank(x: np.float32) -> int:
    """A float's place among all floats, with zero at 0."""
    return int(np.sign(x)) * int(np.abs(x).view(np.int32))


def _float(rank: Array) -> Array:
    return np.copysign(np.abs(rank).astype(np.int32).view(np.float32), rank, dtype=np.float32)
