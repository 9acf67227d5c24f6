"""What a microkernel is: the code that computes one register tile of a convolution.

Output channels lie across a vector's lanes, and a vector of them is a block. The inner loop takes
a slice of the window at a time: a few input channels, at one tap. It broadcasts the slice of each
pixel and combines it with a vector of weights, so sums need not cross lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from qcompile.codegen.microkernels.cost import InnerLoop, TileShape
from qcompile.codegen.storage.layout import Encoding
from qcompile.codegen.storage.operands import Buffer, Weights
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import Builder, Expr, Memory
from qcompile.common.integers import ceil_div
from qcompile.ir import F32, Array, Node, ops
from qcompile.ir.window import Padding

CACHE_LINE = 64
MICROKERNELS: dict[str, type[Microkernel]] = {}
"""Every subclass that names a `family` adds itself."""


@dataclass(frozen=True)
class InputFormat:
    """How a microkernel needs its input stored."""

    encoding: Encoding
    channel_multiple: int  # it reads a pixel's channels in whole multiples of this
    halo: Padding  # the zeros round the input


class Result(NamedTuple):
    """One block of one output pixel."""

    y: Expr
    x: Expr
    block: Expr
    value: Expr


@dataclass(frozen=True)
class Tile:
    """The outputs that are summed in registers together: some pixels by some blocks."""

    k: Builder
    source: Buffer
    shape: TileShape
    top: Expr
    left: Expr
    first_block: Expr
    finish: Callable[[Sequence[Result]], None]
    """Applies the ops that follow the convolution, and stores what they give."""
    staged_row: Callable[[Expr], Memory]
    """A row that the kernel's input stage has made."""
    turn: tuple[Expr, int] | None
    """Where tiles work through one group of blocks after another: this tile's number within its
    group, and how many a group has."""

    @property
    def pixels(self) -> list[tuple[Expr, Expr]]:
        """The row and column of each."""
        rows, columns = range(self.shape.rows), range(self.shape.columns)
        return [(self.top + y, self.left + x) for y in rows for x in columns]

    @property
    def blocks(self) -> list[Expr]:
        return [self.first_block + block for block in range(self.shape.blocks)]

    def finish_all(self, sums: Sequence[Sequence[Expr]]) -> None:
        """Finish the whole tile from `sums[pixel][block]`."""
        self.finish(
            [
                Result(y, x, block, value)
                for (y, x), values in zip(self.pixels, sums, strict=True)
                for block, value in zip(self.blocks, values, strict=True)
            ]
        )


class InputStage(Protocol):
    """Turns a microkernel's input into rows of its own, each made when a tile first needs it."""

    @property
    def dtype(self) -> str: ...

    @property
    def growth(self) -> float:
        """About how many times the input's bytes all its rows take."""

    def row_size(self, source: Buffer) -> int:
        """The elements in one of its rows."""

    def rows_needed(self, first: Array, last: Array) -> tuple[Array, Array]:
        """The start and stop of the rows that the grid's rows from `first` to `last` read."""

    def make_row(self, k: Builder, source: Buffer, row: Expr, into: Memory) -> None: ...


class Microkernel:
    """A subclass names its `family`, and defines `applies`, `inner_loop`, `pack` and `compute`."""

    family: ClassVar[str]
    """Stored tunings refer to it, so it must never change."""
    keeps_zeros_exact = True
    """Whether a window of zeros sums to zero exactly, whatever lies beside it."""
    reads_rings = False
    """True if it finds each input row through `Layout.offset`. The layer before it can then be
    fused with it, and hand over a few rows at a time."""
    patch = (1, 1)
    """The output rows and columns that each pixel of a tile stands for."""
    input_stage: InputStage | None = None

    def __init_subclass__(cls) -> None:
        if "family" in vars(cls):
            MICROKERNELS[cls.family] = cls

    def __init__(self, node: Node, isa: InstructionSet) -> None:
        assert isinstance(node.op, ops.Convolution)
        self.node, self.conv, self.isa = node, node.op, isa

    @classmethod
    def variants(cls, node: Node, isa: InstructionSet) -> Iterable[Microkernel]:
        """Each form in which it might run this layer. They differ in `name`."""
        return [cls(node, isa)]

    def applies(self) -> bool:
        """Whether it can run this layer exactly, with this instruction set."""
        raise NotImplementedError

    @cached_property
    def inner_loop(self) -> InnerLoop:
        """What its work costs. The cost model picks the kernel and its tile from this."""
        raise NotImplementedError

    def pack(self) -> Weights:
        """The layer's weights, in the order in which `compute` reads them."""
        raise NotImplementedError

    def make_weights(self, k: Builder) -> None:
        """Emit the code that runs at load, for weights that have `made_bytes`."""
        raise NotImplementedError

    def compute(self, tile: Tile) -> None:
        """Emit the tile's sums, and hand them to `tile.finish`."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self.family

    @property
    def arithmetic(self) -> str:
        """As `inspect` names it: popcount, int8 or float."""
        return "float" if self.node.type.element == F32 else "int8"

    @property
    def plane_pairs(self) -> int:
        """How many times it goes over the window: for popcounts, once for each pair of planes."""
        return 1

    @property
    def input_format(self) -> InputFormat:
        return InputFormat(Encoding.plain(self.node.input.type), 1, self.conv.window.padding)

    @property
    def width(self) -> int:
        """The output channels in a block."""
        return self.isa.block_width

    @property
    def blocks(self) -> int:
        return ceil_div(self.node.type.channels, self.width)

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of patches that its tiles cover."""
        height, width, _ = self.node.type.shape
        return ceil_div(height, self.patch[0]), ceil_div(width, self.patch[1])

    @cached_property
    def weights(self) -> Weights:
        return self.pack()

    def by_block(self, values: Array) -> Array:
        """A table whose last axis is output channels, padded to whole blocks."""
        spare = self.blocks * self.width - values.shape[-1]
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spare)])

    def window_rows(self, tile: Tile) -> tuple[Expr, Expr]:
        """How many of the window's rows a tile must visit, and the first of them."""
        window, height = self.conv.window, self.node.input.type.shape[0]
        if not self.inner_loop.skips_rows(tile.shape):
            return window.size[0], 0
        spans = window.positions(0, height)
        counts = [sum(0 <= row < height for row in span) for span in spans]
        firsts = [sum(row < 0 for row in span) for span in spans]
        return tile.k.look_up(counts, tile.top), tile.k.look_up(firsts, tile.top)

    def prefetch_weights(self, tile: Tile, first_slice: Expr, slices: int = 1) -> None:
        """While a group of blocks is at work, each slice fetches its share of the next group."""
        if tile.turn is None:
            return
        (number, tiles), loop = tile.turn, self.inner_loop
        share = ceil_div(tile.shape.blocks * loop.block_bytes, tiles * loop.slices)
        if share > CACHE_LINE:  # there is too little work to hide a fetch behind
            return
        start = (tile.first_block + tile.shape.blocks) * loop.block_bytes
        start += (number * loop.slices + first_slice) * share
        for line in range(0, share * slices, CACHE_LINE):
            tile.k.memory(self.weights, "int8").prefetch(start + line)


def each_cell(tile: Tile) -> Iterator[tuple[int, int]]:
    """The number of a pixel and of a block, for every pair in the tile."""
    return ((p, b) for p in range(tile.shape.pixels) for b in range(tile.shape.blocks))
