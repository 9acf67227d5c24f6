"""Popcounts by table, for two pixels at once.

The count of differing bits between four inputs a and four weights w has the parity of a's bits
plus w's. So (count - parity(a) + parity(w)) / 2 is a whole number from 0 to 2, and seven of them
fit a nibble. A table entry holds that for two neighbouring pixels, which halves the lookups. The
parities belong to a pixel or to a filter alone, and are put back afterwards.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.nibbles import NibbleLookup
from qcompile.codegen.microkernels.popcounts import Cells
from qcompile.codegen.storage.operands import Buffer
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    Variable,
    cast,
    fence,
    interleave,
    join,
    like,
    popcount,
    splat,
    tile_start,
)
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Window

MOST_IN_A_NIBBLE = 15 // 2
MOST_IN_A_BYTE = 255 // 2
TABLE_BYTES = 16


def _tables() -> Array:
    """[the second pixel's nibble, the first's, the weights']"""
    a, w = np.indices((16, 16))
    count_a, count_w, differing = (np.bitwise_count(x).astype(int) for x in (a, w, a ^ w))
    halved = (differing - count_a % 2 + count_w % 2) // 2
    return (halved[:, None] << 4 | halved).astype(np.uint8)


@dataclass(frozen=True)
class _TableOffsets:
    """The input stage. For each plane, a row has [pixel][nibble]: where the table for that pixel
    and the one a stride further on starts. Then it has each pixel's sum of parities."""

    window: Window
    input_width: int
    planes: int
    pixel_bytes: int
    dtype = "uint16"
    growth = 4

    @property
    def columns(self) -> int:
        return self.input_width + sum(self.window.padding[1])

    @property
    def plane_size(self) -> int:
        return self.columns * (2 * self.pixel_bytes + 1)

    def row_size(self, source: Buffer) -> int:
        return self.planes * self.plane_size

    def rows_needed(self, first: Array, last: Array) -> tuple[Array, Array]:
        return first * self.window.stride[0], last * self.window.stride[0] + self.window.size[0]

    def make_row(self, k: Builder, source: Buffer, row: Expr, into: Memory) -> None:
        layout, size, stride = source.layout, self.pixel_bytes, self.window.stride[1]
        (top, _), (left, _) = self.window.padding
        lanes = min(size, TABLE_BYTES)
        with k.loop(self.planes) as plane:
            start = k.let(layout.offset(row - top, -left) + plane * layout.pitch)
            made, pixels = into.at(plane * self.plane_size), k.memory(source, "uint8").at(4 * start)
            with k.loop(self.columns - stride) as x, k.loop(ceil_div(size, lanes)) as part:
                at = k.let(tile_start(part, lanes, size))
                places = ((x + n) * (4 * layout.pixel_stride) + at for n in (0, stride))
                a, b = (k.let(cast(pixels.load(place, lanes), "uint16")) for place in places)
                low, high, four = like(a, 0x0F), like(a, 0xF0), like(a, 4)
                halves = [((a & low) | (b & low) << four) << four, (a & high) | (b & high) << four]
                made.store(2 * (x * size + at), interleave(halves))
            with k.loop(self.columns) as x:
                total = k.variable(splat(0, 1, "uint32"))
                with k.loop(ceil_div(size, 4)) as number:
                    word = k.memory(source, "uint32").load(start + x * layout.pixel_stride + number)
                    word = k.let(word ^ word >> like(word, 2))
                    total.value += popcount((word ^ word >> like(word, 1)) & like(word, 0x11111111))
                made.store(2 * size * self.columns + x, cast(total.value, "uint16"))


@dataclass(frozen=True)
class _PairedTile(Tile):
    """A tile of patches, seen as the tile of twice as many pixels that it is."""

    output_width: int

    @cached_property
    def pairs(self) -> list[tuple[Expr, Expr]]:
        """The first pixel of each."""
        columns = (self.left + x for x in range(self.shape.columns // 2))
        starts = [tile_start(column, 2, self.output_width) for column in columns]
        return [(self.top + y, x) for y in range(self.shape.rows) for x in starts]

    @property
    def pixels(self) -> list[tuple[Expr, Expr]]:
        return [(y, x + second) for y, x in self.pairs for second in (0, 1)]


class NibblePairs(NibbleLookup):
    family = "popcount-nibble-pairs"
    patch = (1, 2)

    def applies(self) -> bool:
        conv = self.conv
        is_plain = conv.groups == 1 and conv.window.dilation == (1, 1) and conv.fan_in < 2**16
        return is_plain and self.node.type.shape[1] >= 2 and super().applies()

    @cached_property
    def input_stage(self) -> _TableOffsets:  # type: ignore[override]
        width, planes = self.node.input.type.shape[1], len(self.input_planes)
        return _TableOffsets(self.conv.window, width, planes, self.filters.slices)

    @property
    def _lookups_per_row(self) -> int:
        return 2 * self.conv.window.size[1] * self.filters.slices

    @property
    def _run(self) -> int:
        """The lookups that are summed in nibbles."""
        return _largest_divisor(self._lookups_per_row, MOST_IN_A_NIBBLE)

    @cached_property
    def inner_loop(self) -> InnerLoop:
        loop, source = super().inner_loop, self.node.input.type
        stage_instructions = source.pixels * len(self.input_planes) * (12 + 3 * self.filters.slices)
        return replace(
            loop,
            others=loop.others + 14 / self._run,
            most_blocks=4,
            finish_instructions=2 * loop.finish_instructions,
            stage_cycles=self.isa.core.cycles(others=stage_instructions),
        )

    def compute(self, tile: Tile) -> None:
        paired = _PairedTile(**vars(tile), output_width=self.node.type.shape[1])
        super().compute(replace(paired, shape=replace(tile.shape, columns=2 * tile.shape.columns)))

    def count_planes(self, tile: Tile, input_plane: Expr, weight_plane: Expr) -> Cells:
        assert isinstance(tile, _PairedTile)
        k, window, stage, width = tile.k, self.conv.window, self.input_stage, self.width
        totals = self.zeros(tile, "uint16", width)
        parities = [k.variable(splat(0, 1, "uint16")) for _ in tile.pixels]
        runs = self._lookups_per_row // self._run
        per_chunk = _largest_divisor(runs, MOST_IN_A_BYTE // self._run)
        with k.loop(k.hidden((rows := self.window_rows(tile))[0]), rows[1]) as row:

            def staged(y: Expr) -> Memory:
                return tile.staged_row(y * window.stride[0] + row).at(
                    input_plane * stage.plane_size
                )

            step = 2 * stage.pixel_bytes * window.stride[1]
            offsets = [staged(y).at(x * step) for y, x in tile.pairs]
            with k.loop(k.hidden(runs // per_chunk)) as chunk:
                sums = _ByteSums(k, len(offsets), tile.shape.blocks, width)
                with k.loop(k.hidden(per_chunk)) as run:
                    first = k.let((chunk * per_chunk + run) * self._run)
                    sums.add(self._look_up(tile, offsets, row, first, weight_plane))
                for cell, halved in sums.by_pixel().items():
                    totals[cell].value += cast(halved, "uint16")
            for (y, x), parity in zip(tile.pixels, parities, strict=True):
                first = 2 * stage.pixel_bytes * stage.columns + x * window.stride[1]
                for column in range(window.size[1]):
                    parity.value += staged(y).load(first + column)

        table = k.table(self._weight_parities)
        excess = []
        for block in tile.blocks:
            at = (weight_plane * self.blocks + block) * (window.size[0] + 1) + rows[1]
            excess.append(
                k.let(table.load((at + rows[0]) * width, width) - table.load(at * width, width))
            )
        return {
            (p, b): total.value + total.value + splat(parities[p].value, width) - excess[b]
            for (p, b), total in totals.items()
        }

    def _look_up(
        self, tile: Tile, offsets: list[Memory], row: Expr, first: Expr, plane: Expr
    ) -> list[list[Expr]]:
        """One run of lookups from number `first` of a row, summed for each pair and block."""
        k, width, per_row = tile.k, self.width, self._lookups_per_row
        tables, weights = k.table(_tables()), k.memory(self.weights, "uint8")
        self.prefetch_weights(tile, (row * per_row + first) >> 1, ceil_div(self._run, 2))
        sums = [[splat(0, width, "uint8") for _ in tile.blocks] for _ in offsets]
        firsts = ((b * self.conv.window.size[0] + row) * per_row + first for b in tile.blocks)
        blocks = [weights.at((at * self.stored_planes + plane) * width) for at in firsts]
        pairs = [memory.at(first) for memory in offsets]
        for number in range(self._run):
            place = number * self.stored_planes * width
            nibbles = [k.let(block.load(place, width)) for block in blocks]
            for totals, pair in zip(sums, pairs, strict=True):
                offset = k.let(cast(pair.load(number), "int32"))
                table = k.let(
                    join([k.let(tables.load(offset, TABLE_BYTES))] * (width // TABLE_BYTES))
                )
                # Unfenced, LLVM reorders the additions and runs out of registers.
                totals[:] = (
                    k.let(fence(self.multiply_add(total, table, w)))
                    for total, w in zip(totals, nibbles, strict=True)
                )
        return sums

    @cached_property
    def _weight_parities(self) -> Array:
        """[plane, block, row, lane]: the sum of the nibbles' parities over the rows before it."""
        by_row = (np.bitwise_count(self.weights.packed) & 1).sum((2, 3, 4), dtype=np.uint16)
        before = np.pad(by_row.cumsum(1, dtype=np.uint16), [(0, 0), (1, 0), (0, 0), (0, 0)])
        return np.ascontiguousarray(before.transpose(2, 0, 1, 3))


class _ByteSums:
    """Sums of pairs of nibbles. The whole bytes may wrap: with the high nibbles' sum, which does
    not, they still tell the low nibbles'."""

    def __init__(self, k: Builder, pairs: int, blocks: int, width: int) -> None:
        self._sums: dict[tuple[int, int], tuple[Variable, Variable]] = {
            (pair, block): (
                k.variable(splat(0, width, "uint8")),
                k.variable(splat(0, width, "uint8")),
            )
            for pair in range(pairs)
            for block in range(blocks)
        }

    def add(self, runs: list[list[Expr]]) -> None:
        for (pair, block), (whole, high) in self._sums.items():
            value = runs[pair][block]
            whole.value += value
            high.value += value >> like(value, 4)

    def by_pixel(self) -> Cells:
        cells = {}
        for (pair, block), (whole, high) in self._sums.items():
            cells[2 * pair, block] = whole.value - (high.value << like(high.value, 4))
            cells[2 * pair + 1, block] = high.value
        return cells


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)
