"""A step is what the runtime calls: one op, with all that has been fused into it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from qcompile.codegen.microkernels import Choice
from qcompile.codegen.schedules.nest import Nest
from qcompile.codegen.storage.operands import Buffer, Port
from qcompile.codegen.targets import InstructionSet
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Node, ops


@dataclass(eq=False)
class Step:
    """A node, and the elementwise nodes that are applied to its result while it is in registers.

    A step with no nodes hands `source` to the caller.
    """

    nodes: list[Node]
    isa: InstructionSet
    width: int  # the channels that it handles at once
    port: Port | None = None
    source: Node | None = None
    reads: dict[Node, Buffer] = field(default_factory=dict)
    writes: list[Buffer] = field(default_factory=list)
    overwrites: dict[Buffer, Buffer] = field(default_factory=dict)  # a read, and the write over it
    producer: Step | None = None
    """The step before, if that makes this one's input a few rows at a time, as they are needed."""

    pixel_values: Array | None = None
    """Of an input that is read as an image's bytes: what each stands for, as [channel, byte]."""

    # Of a convolution alone.
    choice: Choice | None = None
    nest: Nest | None = None
    operand: Buffer | None = None  # its input, in the format that its microkernel asked for

    @property
    def head(self) -> Node:
        return self.source or self.nodes[0]

    @property
    def epilogue(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, ops.Elementwise)]

    @property
    def blocks(self) -> int:
        return ceil_div(self.head.type.channels, self.width)

    @property
    def chain(self) -> list[Step]:
        """Its producers from the first on, and then itself."""
        return [*(self.producer.chain if self.producer else []), self]

    @property
    def buffers_read(self) -> list[Buffer]:
        """Those in the arena, by the whole chain."""
        buffers = (b for step in self.chain for b in (*step.reads.values(), step.operand))
        return [buffer for buffer in buffers if buffer and not buffer.layout.ring]

    @property
    def band_height(self) -> int:
        """The output rows that it makes together."""
        if not self.choice:
            return 1
        return min(self.choice.tile.rows * self.choice.kernel.patch[0], self.head.type.shape[0])

    @property
    def band_count(self) -> int:
        return self.choice.counts[0] if self.choice else self.head.type.shape[0]

    @property
    def band_order(self) -> Array:
        """The band of each tile, in the order in which they run."""
        if self.nest and self.nest.counts[0] > 1:
            return self.nest.visits[:, 1]
        return np.arange(self.band_count)

    def grid_rows(self) -> tuple[Array, Array]:
        """For each band of a convolution, its first and last row of patches."""
        assert self.choice
        rows = self.choice.tile.rows
        first = np.minimum(np.arange(self.band_count) * rows, self.choice.kernel.grid[0] - rows)
        return first, first + rows - 1

    def input_rows(self) -> tuple[Array, Array]:
        """For each band, where the rows that it reads start and stop."""
        if isinstance(self.head.op, ops.Nudge):
            return self.band_order, self.band_order + 1
        if not self.choice:
            assert isinstance(self.head.op, ops.Pooling)
            spans = self.head.op.spans(0, self.head.input.type.shape[0])
            return np.array([span[0] for span in spans]), np.array([span[-1] + 1 for span in spans])
        kernel, height = self.choice.kernel, self.head.type.shape[0]
        window, patch = kernel.conv.window, kernel.patch[0]
        first, last = (np.minimum(rows * patch, height - patch) for rows in self.grid_rows())
        above, below = window.padding[0]
        extent = window.extent(0) + kernel.input_format.halo[0][1] - below
        return first * window.stride[0] - above, (last + patch - 1) * window.stride[
            0
        ] - above + extent

    def rows_made(self, producer: Step) -> Array:
        """For each band, how far `producer` has written once it has made whole bands for it."""
        stops, height = self.input_rows()[1], producer.head.type.shape[0]
        asked = np.maximum(stops, 1)  # a band that reads only padding still has the first made
        return np.maximum(stops, np.minimum(asked + -asked % producer.band_height, height))
