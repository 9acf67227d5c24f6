"""Arranges a layer's filters in blocks, as microkernels read them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Node, ops


@dataclass(frozen=True)
class FilterBlocks:
    """Blocks of `width` filters, which read their inputs in slices of `depth` channels.

    A block that straddles groups reads the inputs of all of them, with zero weights where an input
    is not in a filter's group.
    """

    shape: tuple[int, ...]  # [outputs, rows, columns, inputs per group]
    groups: int
    width: int
    depth: int

    @cached_property
    def _span(self) -> tuple[Array, int]:
        outputs, inputs = self.shape[0], self.shape[3]
        first = np.arange(0, outputs, self.width)
        last = np.minimum(first + self.width, outputs) - 1
        per_group = outputs // self.groups
        starts = first // per_group * inputs // self.depth
        stops = ((last // per_group + 1) * inputs + self.depth - 1) // self.depth
        count = int((stops - starts).max())
        return np.minimum(starts, stops.max() - count), count

    @property
    def first_slices(self) -> Array:
        """Where each block starts to read a pixel."""
        return self._span[0]

    @property
    def slices(self) -> int:
        """How many every block reads at each tap."""
        return self._span[1] if self.groups > 1 else ceil_div(self.shape[3], self.depth)

    def arrange(self, values: Array, per_lane: int, zero: int = 0) -> Array:
        """`values` as [block, row, column, slice, part of the slice, lane, `per_lane` inputs].

        They may be the first blocks' alone. `zero` fills the places that no input has.
        """
        outputs, rows, columns, inputs = values.shape
        blocks = ceil_div(outputs, self.width)
        spread = np.full(
            (blocks * self.width, rows, columns, self.slices * self.depth), zero, values.dtype
        )
        if self.groups == 1:
            spread[:outputs, ..., :inputs] = values
        else:
            for output in range(outputs):
                start = output // (self.shape[0] // self.groups) * inputs
                start -= self.first_slices[output // self.width] * self.depth
                spread[output, ..., start : start + inputs] = values[output]
        # Spare lanes repeat a filter, since zero would be one more value for the stored palette.
        spread[outputs:] = spread[outputs - 1]
        split = spread.reshape(blocks, self.width, rows, columns, self.slices, -1, per_lane)
        return np.ascontiguousarray(split.transpose(0, 2, 3, 4, 5, 1, 6))


def share_of_rows_inside(node: Node) -> float:
    """Of the window's rows over all outputs, the share that do not lie in the padding."""
    assert isinstance(node.op, ops.Convolution)
    height = node.input.type.shape[0]
    rows = [row for span in node.op.window.positions(0, height) for row in span]
    return sum(0 <= row < height for row in rows) / len(rows)
