"""Moving elements in a regular pattern, which needs no table of indices."""

from dataclasses import dataclass
from math import prod

import numpy as np

from qcompile.ir.graph import Node, Op
from qcompile.ir.types import Array, Code, Float, Int, Shape, TensorType, require

Position = tuple[int, int, int]
"""A row, a column and a channel."""
Loop = tuple[int, Position]
"""A number of turns, and how far each turn moves in the input."""


@dataclass(frozen=True, eq=False)
class Rearrange(Op):
    """Reads the input along nested loops: transposes, slices, shuffles and depth-to-space.

    Each axis of the result is a nest of loops, outermost first. For example, depth-to-space from
    5x7x12 to 10x14x3 has

        rows      (5, (1, 0, 0)), (2, (0, 0, 6))
        columns   (7, (0, 1, 0)), (2, (0, 0, 3))
        channels  (3, (0, 0, 1))
    """

    name = "rearrange"
    rows: tuple[Loop, ...]
    columns: tuple[Loop, ...]
    channels: tuple[Loop, ...]
    start: Position = (0, 0, 0)

    @classmethod
    def matching(cls, sources: Array, shape: Shape) -> "Rearrange | None":
        """The op that reads `sources`, or None if they follow no such pattern.

        `sources` is [rows, columns, channels] of flat indices into an input of `shape`.
        """
        edges = [
            np.stack(np.unravel_index(edge, shape), axis=-1)
            for edge in (sources[:, 0, 0], sources[0, :, 0], sources[0, 0])
        ]
        rows, columns, channels = map(_loops_through, edges)
        if rows is None or columns is None or channels is None:
            return None
        op = cls(rows, columns, channels, tuple(edges[0][0].tolist()))
        return op if op._stays_inside(shape) and (op.sources(shape) == sources).all() else None

    @property
    def axes(self) -> tuple[tuple[Loop, ...], ...]:
        return self.rows, self.columns, self.channels

    @property
    def shape(self) -> Shape:
        height, width, channels = (prod(turns for turns, _ in loops) for loops in self.axes)
        return height, width, channels

    def sources(self, shape: Shape) -> Array:
        """For each element of the result, its flat index in an input of `shape`."""
        strides = np.array([shape[1] * shape[2], shape[2], 1])
        indices = np.array(strides @ self.start, np.int32)
        for turns, step in sum(self.axes, ()):
            indices = np.add.outer(indices, np.arange(turns, dtype=np.int32) * int(strides @ step))
        return indices.reshape(self.shape)

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float, Int, Code)
        require(all(turns > 0 for turns, _ in sum(self.axes, ())), "a loop has no turns")
        result = TensorType(self.shape, x.element)
        require(self._stays_inside(x.shape), f"it reads outside {x}")
        return result

    def evaluate(self, node: Node, x: Array) -> Array:
        return x.reshape(len(x), prod(x.shape[1:]))[:, self.sources(node.input.type.shape)]

    def _stays_inside(self, shape: Shape) -> bool:
        spans = np.array([(0, 0, 0), *(np.multiply(n - 1, step) for n, step in sum(self.axes, ()))])
        least, most = (self.start + side(spans, 0).sum(0) for side in (np.minimum, np.maximum))
        return bool((least >= 0).all() and (most < shape).all())


def _loops_through(positions: Array) -> tuple[Loop, ...] | None:
    """A guess, which the caller checks, at the loops that visit `positions` [count, 3] in order."""
    loops: list[Loop] = []
    while len(positions) > 1:
        steps = np.diff(positions, axis=0)
        changes = np.flatnonzero((steps != steps[0]).any(axis=1))
        turns = int(changes[0]) + 1 if changes.size else len(positions)
        if len(positions) % turns:
            return None
        loops.insert(0, (turns, tuple(steps[0].tolist())))
        positions = positions[::turns]
    return tuple(loops)
