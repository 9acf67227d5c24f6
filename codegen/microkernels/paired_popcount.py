"""Counts the differing bits of two words with one popcount.

Take input words a and b, their weights v and w, and let p = a ^ b and q = v ^ w. Where p and q
differ, exactly one of the two inputs differs from its weight. Elsewhere both do or neither does.
Going through the cases, with `f = ~p where b ^ v is set, and q elsewhere`,

    count(a ^ v) + count(b ^ w) = 2 * count(f) + count(p) - count(q)

count(p) is the same for every filter, and count(q) is known when the model is built. What remains
is an XOR, a bit select, a count and an addition, where two words otherwise take six instructions.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Tile, each_cell
from qcompile.codegen.microkernels.byte_popcount import MOST_ADDITIONS, sums_of_bytes
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.filters import share_of_rows_inside
from qcompile.codegen.microkernels.instructions import Instruction
from qcompile.codegen.microkernels.popcounts import Cells, PopcountKernel
from qcompile.codegen.microkernels.sums import Span, Sums
from qcompile.codegen.storage.operands import Buffer, Weights
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    cast,
    intrinsic,
    join,
    lanes_of,
    popcount,
    reinterpret,
    splat,
)
from qcompile.ir import Array, Window
from qcompile.ir.types import WORD_BITS

SELECT_TRUTH_TABLE = 0xCA
STAGE_CYCLES = 6  # for each pair of input words


@dataclass(frozen=True)
class _PairedWords:
    """A row of pairs, as b and then ~p, followed by count(p) for each pixel and each window."""

    window: Window
    outputs: int  # in a row
    planes: int
    pairs: int  # in each plane of a pixel
    copies: int  # of each word: a register's worth, where broadcasting takes a vector unit
    dtype = "uint32"

    @property
    def growth(self) -> float:
        return self.copies + 1 / self.pairs

    @property
    def _pixels(self) -> int:
        return (self.outputs - 1) * self.window.stride[1] + self.window.extent(1)

    def row_size(self, source: Buffer) -> int:
        return self.window_count_at(self.planes, 0)

    def rows_needed(self, first: Array, last: Array) -> tuple[Array, Array]:
        stride = self.window.stride[0]
        return first * stride, last * stride + self.window.extent(0)

    def pair_at(self, plane: Expr, x: Expr, pair: Expr) -> Expr:
        return ((plane * self._pixels + x) * self.pairs + pair) * (2 * self.copies)

    def _pixel_count_at(self, x: Expr) -> Expr:
        return self.pair_at(self.planes, 0, 0) + x

    def window_count_at(self, plane: Expr, output: Expr) -> Expr:
        return self._pixel_count_at(self._pixels) + plane * self.outputs + output

    def make_row(self, k: Builder, source: Buffer, row: Expr, into: Memory) -> None:
        layout, window, ((top, _), (left, _)) = source.layout, self.window, self.window.padding
        words = k.memory(source, "uint32").at(k.let(layout.offset(row - top, -left)))
        with k.loop(self.planes) as plane:
            with k.loop(self._pixels) as x:
                count = k.variable(splat(0, 1, "uint32"))
                with k.loop(self.pairs) as pair:
                    first = x * layout.pixel_stride + plane * layout.pitch + 2 * pair
                    b = k.let(words.load(first + 1))
                    p = k.let(words.load(first) ^ b)
                    into.store(self.pair_at(plane, x, pair), splat(b, self.copies))
                    into.store(self.pair_at(plane, x, pair) + self.copies, splat(~p, self.copies))
                    count.value += popcount(p)
                into.store(self._pixel_count_at(x), count.value)
            with k.loop(self.outputs) as output:
                first = self._pixel_count_at(output * window.stride[1])
                taps = [into.load(first + n * window.dilation[1]) for n in range(window.size[1])]
                into.store(self.window_count_at(plane, output), sum(taps[1:], taps[0]))


class _CountsInBytes(Instruction):
    """Tells `Sums` how NEON holds its counts."""

    narrow_dtype, may_unroll = "uint8", False

    def widen(self, narrow: Expr) -> Expr:
        return reinterpret(sums_of_bytes(self.isa, narrow), "int32")


class PairedPopcount(PopcountKernel):
    family = "popcount-pairs"
    load_bits = 2 * WORD_BITS

    def applies(self) -> bool:
        can_count = self.isa.has("neon") or self.isa.has("avx512vpopcntdq")
        return can_count and self.conv.groups == 1 and super().applies()

    @cached_property
    def input_stage(self) -> _PairedWords:  # type: ignore[override]
        copies = self.isa.lanes if self.isa.has("neon") else 1
        outputs, planes = self.node.type.shape[1], len(self.input_planes)
        return _PairedWords(self.conv.window, outputs, planes, self.filters.slices, copies)

    @cached_property
    def inner_loop(self) -> InnerLoop:
        # ARM's cores before those with dot products need both vector units for a bit select.
        is_select_slow = self.isa.has("neon") and not self.isa.has("dotprod")
        loop, pairs = self.loop_of(4 + is_select_slow), len(self.input_planes) * self.filters.slices
        return replace(
            loop,
            input_loads=2 + is_select_slow,  # those cores are short of issue slots too
            weight_loads=2,
            finish_instructions=loop.finish_instructions + 2 * self.plane_pairs,
            stage_cycles=STAGE_CYCLES * self.node.input.type.pixels * pairs,
            weight_registers=2,
            pixel_registers=2,
            spare_registers=6,
            visited_rows=share_of_rows_inside(self.node),
        )

    @cached_property
    def _paired_weights(self) -> Array:
        """v and q, as [block, row, column, pair, v or q, plane, lane]."""
        words = super().pack().packed
        words[:, :, :, :, 1] ^= words[:, :, :, :, 0]
        return words

    def pack(self) -> Weights:
        return Weights(self._paired_weights)

    def borders(self, skipping: bool) -> tuple[Array, Array, Array]:
        """`count_planes` leaves count(q) in, so the constants take it out."""
        row_kinds, column_kinds, constants = super().borders(skipping)
        counts = np.bitwise_count(self._paired_weights[:, :, :, :, 1]).sum((2, 3), dtype=np.int64)
        by_row = counts.transpose(1, 2, 0, 3).reshape(*counts.shape[1:3], -1)
        by_row = by_row[..., : self.node.type.channels] * self.weight_planes.weights.T
        height = self.node.input.type.shape[0]
        rows = np.array(self.conv.window.positions(0, height))
        visited = np.zeros((len(constants), rows.shape[1]), np.int64)
        visited[row_kinds] = (rows >= 0) & (rows < height) | (not skipping)
        excess = self.input_planes.weights.sum() * visited @ by_row.sum(1)
        return row_kinds, column_kinds, constants + excess[:, None]

    def count_planes(self, tile: Tile, input_plane: Expr, weight_plane: Expr) -> Cells:
        k, stage, window, pairs = tile.k, self.input_stage, self.conv.window, self.filters.slices
        rows, columns = Span(window.size[0], *self.window_rows(tile)), window.size[1]
        counter = (_CountsInBytes if self.isa.has("neon") else Instruction)(self.isa)
        zeros = [splat(0, self.width, "int32")] * tile.shape.blocks
        sums = Sums(k, counter, tile.shape.pixels, zeros)

        def staged(y: Expr, row: Expr) -> Memory:
            return tile.staged_row(y * window.stride[0] + row * window.dilation[0])

        # One loop runs along a whole row of the window.
        column, pair = np.indices((columns, pairs)).reshape(2, -1)
        offsets = stage.pair_at(0, column * window.dilation[1], pair)
        with sums.loops(rows, Span.whole(1), len(offsets), self._run) as (row, _, number):
            position = k.let(row * len(offsets) + number)
            planes = input_plane * len(self.weight_planes) + weight_plane
            self.prefetch_weights(tile, planes * self.positions + position)
            corner = stage.pair_at(input_plane, tile.left * window.stride[1], 0)
            first = k.let(corner + k.look_up(offsets, number))
            inputs = [
                staged(tile.top + y, row).at(first + stage.pair_at(0, x * window.stride[1], 0))
                for y, x in np.ndindex(tile.shape.rows, tile.shape.columns)
            ]
            self._add_pair(tile, sums, inputs, position, weight_plane)

        shared = [k.variable(splat(0, 1, "uint32")) for _ in tile.pixels]
        with k.loop(rows.length, rows.first) as row:
            for count, (y, x) in zip(shared, tile.pixels, strict=True):
                count.value += staged(y, row).load(stage.window_count_at(input_plane, x))
        halves = sums.values
        return {
            (p, b): halves[p][b] * 2 + splat(cast(shared[p].value, "int32"), self.width)
            for p, b in each_cell(tile)
        }

    @property
    def _run(self) -> int:
        """The most pairs whose counts a lane can sum."""
        if not self.isa.has("neon"):
            return self.positions
        pairs = self.conv.window.size[1] * self.filters.slices
        divisors = (n for n in range(MOST_ADDITIONS, 0, -1) if pairs % n == 0)
        return MOST_ADDITIONS if pairs <= MOST_ADDITIONS else next(divisors)

    def _add_pair(
        self, tile: Tile, sums: Sums, inputs: list[Memory], position: Expr, plane: Expr
    ) -> None:
        k, copies = tile.k, self.input_stage.copies
        start = (tile.first_block * self.positions + position) * 2 * self.stored_planes + plane
        weights = k.memory(self.weights, "uint32").at(k.let(start * self.width))

        def input_word(pixel: Memory, part: int) -> Expr:
            word = k.let(pixel.load(part * copies, copies))
            return splat(word, self.width) if copies == 1 else join([word] * (self.width // copies))

        def weight_word(block: int, part: int) -> Expr:
            first = block * self.positions * 2 + part
            return k.let(weights.load(first * self.stored_planes * self.width, self.width))

        filters = [
            (weight_word(block, 0), weight_word(block, 1)) for block in range(tile.shape.blocks)
        ]
        for totals, pixel in zip(sums.cells, inputs, strict=True):
            b, not_p = k.let(input_word(pixel, 0)), k.let(input_word(pixel, 1))
            for total, (v, q) in zip(totals, filters, strict=True):
                f = self._select(k.let(b ^ v), not_p, q)
                if lanes_of(total.value) > self.width:
                    total.value += popcount(reinterpret(f, "uint8"))
                else:
                    total.value += reinterpret(popcount(f), "int32")

    def _select(self, mask: Expr, where_set: Expr, elsewhere: Expr) -> Expr:
        """LLVM would rewrite plain logic as several XORs, so x86 names its instruction."""
        if not self.isa.is_x86:
            return (mask & where_set) | (~mask & elsewhere)
        table = splat(SELECT_TRUTH_TABLE, 1, "int32")
        return intrinsic(
            "x86.avx512.pternlog.d.512", "uint32x16", mask, where_set, elsewhere, table
        )
