"""What every inner loop shares.

Output channels lie across a vector's lanes. Each step broadcasts a few input channels of one
pixel and combines them with a vector of weights, so no sum ever has to cross lanes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from qcompile.codegen.layout import Encoding, Layout
from qcompile.codegen.operands import Buffer, WeightForm, Weights
from qcompile.codegen.targets import Target
from qcompile.codegen.tir import Builder, Expr
from qcompile.ir import F32, Array, Codebook, Node, ops
from qcompile.ir.window import NO_PADDING, Padding

LOAD_COST = 0.12  # in instructions: loads have ports of their own, but are not quite free
CACHE_LINE = 64
NEAREST_CACHE = 24 << 10  # the weights that stay there beside the activations
CACHED_WEIGHTS = 384 << 10  # and in the second level


@dataclass(frozen=True)
class Tile:
    """The outputs that are summed in registers together: some pixels by some blocks of channels."""

    k: Builder
    source: Buffer
    pixels: list[tuple[Expr, Expr]]  # output row and column
    corners: list[Expr]  # where each pixel's window starts in `source`, in elements
    blocks: list[Expr]
    rows: tuple[Expr, Expr]  # the first row of the window to visit, and how many
    skips_rows: bool  # whether those leave out the rows that lie in the padding
    upcoming: tuple[Expr, int] | None  # weights to prefetch: the first byte, and bytes per step

    def cells(self) -> Iterator[tuple[int, int]]:
        return ((p, b) for p in range(len(self.pixels)) for b in range(len(self.blocks)))


class Microkernel:
    unit: int
    """Input channels that a step consumes."""

    sums_per_cell: ClassVar[int] = 1
    """Registers that the inner loop holds for each register of results."""
    spare_registers: int = 1
    steps_at_once: ClassVar[int] = 1
    latency: ClassVar[int] = 4
    """Cycles before a sum can be added to again."""
    most_blocks: ClassVar[int] = 8
    input_load_cost: ClassVar[float] = LOAD_COST
    weight_load_cost: ClassVar[float] = LOAD_COST
    keeps_zeros_exact: ClassVar[bool] = True
    """Whether a window of zeros sums to zero exactly, whatever lies beside it."""

    def __init__(self, node: Node, target: Target) -> None:
        assert isinstance(node.op, ops.Convolution)
        self.node, self.conv, self.target = node, node.op, target

    @property
    def kind(self) -> str:
        """As `inspect` names it: popcount, int8 or float."""
        return "float" if self.node.type.element == F32 else "int8"

    @property
    def form(self) -> WeightForm:
        raise NotImplementedError

    @property
    def instructions(self) -> float:
        """Vector instructions for one step of one register."""
        raise NotImplementedError

    def applies(self) -> bool:
        raise NotImplementedError

    def accumulate(self, tile: Tile) -> dict[tuple[int, int], Expr]:
        """Emit the sums, and return the result for each of the tile's cells."""
        raise NotImplementedError

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        """One step of one block."""
        raise NotImplementedError

    @property
    def register_types(self) -> tuple[tuple[str, int], ...]:
        """The type and lanes of `multiply_add`'s inputs, weights and total."""
        raise NotImplementedError

    @property
    def encoding(self) -> Encoding:
        """How it needs its input stored."""
        return Encoding.plain(self.node.input.type)

    @property
    def halo(self) -> Padding:
        """The zeros that it needs round its input."""
        return self.conv.window.padding

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns that its tiles cover."""
        return self.node.type.shape[:2]

    @property
    def width(self) -> int:
        """Output channels in a block."""
        return self.target.width

    @property
    def pieces(self) -> int:
        """Registers in a block."""
        return self.width // self.target.lanes

    @property
    def reach(self) -> int:
        """It reads input channels in whole multiples of this."""
        return self.unit

    @property
    def passes(self) -> int:
        """How many times it goes over the window."""
        return 1

    @property
    def shares_inputs(self) -> bool:
        """Whether all blocks read the same input channels."""
        return self.conv.groups == 1

    @property
    def skips_padded_rows(self) -> bool:
        """Whether it honours `Tile.rows`."""
        return False

    @property
    def blocks(self) -> int:
        return -(-self.node.type.channels // self.width)

    @cached_property
    def span(self) -> tuple[Array, int]:
        """The step at which each block starts in a pixel, and how many steps every block takes.

        A block that straddles groups reads all of their inputs, with zero weights where an input
        is not in an output's group.
        """
        outputs, inputs = self.node.type.channels, self.conv.weight.shape[3]
        first = np.arange(self.blocks) * self.width
        last = np.minimum(first + self.width, outputs) - 1
        per_group = outputs // self.conv.groups
        starts = first // per_group * inputs // self.reach
        stops = -(-(last // per_group + 1) * inputs // self.reach)
        count = int((stops - starts).max())
        steps = self.reach // self.unit
        return np.minimum(starts, stops.max() - count) * steps, count * steps

    @property
    def steps(self) -> int:
        return self.span[1]

    @property
    def columns(self) -> int:
        """Of the window, each of which takes `steps`."""
        return self.conv.window.size[1]

    @property
    def table(self) -> Array | None:
        weight = self.conv.weight
        return weight.levels if isinstance(weight, Codebook) else None

    @property
    def planes(self) -> int:
        return 1

    @cached_property
    def weights(self) -> Weights:
        starts = None if self.conv.groups == 1 else self.span[0]
        shape = self.width, self.unit, self.steps, self.planes
        return Weights(self.conv.weight, self.table, self.form, *shape, self.conv.groups, starts)

    @property
    def streams_weights(self) -> bool:
        """Whether to finish one group of blocks before the next, and so read each weight once."""
        size, source = self.weights.unpacked_bytes, self.node.input.type
        input_bytes = Layout.of(source, self.encoding, self.reach, NO_PADDING).nbytes
        return size > min(CACHED_WEIGHTS, max(NEAREST_CACHE, 16 * input_bytes))

    def cost(self) -> float:
        """Vector instructions for the whole layer."""
        steps = self.conv.window.size[0] * self.columns * self.steps * self.passes
        return self.node.type.pixels * self.blocks * self.pieces * steps * self.instructions

    def tap_offset(self, layout: Layout, row: Expr, column: Expr) -> Expr:
        rows, columns = self.conv.window.dilation
        return row * (rows * layout.row_stride) + column * (columns * layout.pixel_stride)

    def prefetch(self, tile: Tile, step: Expr, steps: int = 1) -> None:
        """Fetch the share of the upcoming weights that falls to `steps` steps from `step`."""
        if tile.upcoming is not None:
            start, stride = tile.upcoming
            for line in range(0, stride * steps, CACHE_LINE):
                tile.k.memory(self.weights, "int8").prefetch(start + step * stride + line)

    def first_step(self, tile: Tile) -> Expr:
        """With groups a tile has one block, and this is where its inputs start."""
        return tile.k.look_up(self.span[0], tile.blocks[0]) if self.conv.groups > 1 else 0

    def by_channel(self, values: Array) -> Array:
        """A table whose last axis is output channels, padded to whole blocks."""
        spare = self.blocks * self.width - values.shape[-1]
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spare)])
