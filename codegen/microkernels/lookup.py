"""Real inputs and weights of few levels: a table of sums replaces most multiplications.

For a few inputs, one register holds their sum under every combination of levels. A lane's weights
for those inputs are the index of its entry, so a permutation and an addition do the work of
several multiply-adds. The indices stay packed in memory.
"""

from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Microkernel, Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.filters import FilterBlocks, share_of_rows_inside
from qcompile.codegen.storage.operands import Weights
from qcompile.codegen.tir import Expr, Variable, cast, divide, intrinsic, multiply_add, splat
from qcompile.common.integers import ceil_div
from qcompile.ir import F32, Codebook
from qcompile.ir.types import WORD_BITS, index_bits

_PERMUTE = {256: "x86.avx2.permps", 512: "x86.avx512.permvar.sf.512"}


class Lookup(Microkernel):
    family = "lookup"
    reads_rings = True

    def applies(self) -> bool:
        weight = self.conv.weight
        if self.node.type.element != F32 or not isinstance(weight, Codebook):
            return False
        can_permute = self.isa.has("avx2") and weight.levels.shape[1] <= self.width
        return can_permute and self.conv.groups == len(weight.levels) == 1

    @property
    def _level_count(self) -> int:
        return int(self.conv.codebook.levels.shape[1])

    @property
    def _depth(self) -> int:
        """The inputs that one table sums."""
        return max(n for n in range(1, 5) if self._level_count**n <= self.width)

    @property
    def _index_bits(self) -> int:
        return index_bits(self._level_count**self._depth)

    @property
    def _per_word(self) -> int:
        return WORD_BITS // self._index_bits

    @cached_property
    def inner_loop(self) -> InnerLoop:
        slices = ceil_div(self.conv.weight.shape[3], self._depth)
        return InnerLoop(
            self.conv.window.taps * slices,
            block_bytes=self.conv.window.taps * ceil_div(slices, self._per_word) * self.width * 4,
            multiplies=0,
            others=2.5,
            latency=3,
            pixel_multiplies=self._depth,
            weight_others=1,
            input_loads=self._depth,
            spare_registers=self._depth + 3,
            most_blocks=12,
            visited_rows=share_of_rows_inside(self.node),
        )

    def pack(self) -> Weights:
        """[block, row, column, word, lane], with the first table's index in the lowest bits."""
        indices, depth = self.conv.codebook.indices, self._depth
        digits = FilterBlocks(indices.shape, 1, self.width, depth * self._per_word).arrange(
            indices, depth
        )
        entries = digits @ (self._level_count ** np.arange(depth)).astype(np.uint8)
        shifts = (self._index_bits * np.arange(self._per_word, dtype=np.uint32))[:, None]
        return Weights(np.bitwise_or.reduce(entries.astype(np.uint32) << shifts, axis=4))

    def compute(self, tile: Tile) -> None:
        k, inputs = tile.k, self.conv.weight.shape[3]
        zero = splat(0, self.width, "float32")
        sums = [[k.variable(zero) for _ in tile.blocks] for _ in tile.pixels]
        with k.loop(*self.window_rows(tile)) as row, k.loop(self.conv.window.size[1]) as column:
            whole, rest = divmod(inputs, self._depth)
            with k.loop(whole) as number:
                self._add_slice(tile, sums, row, column, number, self._depth)
            if rest:
                self._add_slice(tile, sums, row, column, whole, rest)
        tile.finish_all([[total.value for total in totals] for totals in sums])

    def _add_slice(
        self,
        tile: Tile,
        sums: list[list[Variable]],
        row: Expr,
        column: Expr,
        number: Expr,
        inputs: int,
    ) -> None:
        k, window, width = tile.k, self.conv.window, self.width
        digits = np.arange(width) // self._level_count ** np.arange(inputs)[:, None]
        table = k.table(self.conv.codebook.levels[0][digits % self._level_count].astype(np.float32))
        levels = [k.let(table.load(n * width, width)) for n in range(inputs)]

        words, (word, place) = self.weights.packed.shape[3], divide(number, self._per_word)
        first = k.let((row * window.size[1] + column) * words + word)
        shift = k.let(splat(cast(place * self._index_bits, "int32"), width))
        weights = k.memory(self.weights, "int32")
        # The permutation ignores the bits above a whole register's index; ours may be fewer.
        mask = splat((1 << self._index_bits) - 1, width, "int32")
        indices = []
        for block in tile.blocks:
            index = weights.load((block * window.taps * words + first) * width, width) >> shift
            indices.append(k.let(index if 1 << self._index_bits == width else index & mask))

        for (y, x), totals in zip(tile.pixels, sums, strict=True):
            top = y * window.stride[0] - window.padding[0][0] + row * window.dilation[0]
            left = x * window.stride[1] - window.padding[1][0] + column * window.dilation[1]
            pixel = k.memory(tile.source, "float32").at(tile.source.layout.offset(top, left))
            values = [splat(pixel.load(number * self._depth + n), width) for n in range(inputs)]
            entries = values[0] * levels[0]
            for value, level in zip(values[1:], levels[1:], strict=True):
                entries = multiply_add(value, level, entries)
            entries = k.let(entries)
            for total, index in zip(totals, indices, strict=True):
                name = _PERMUTE[self.isa.vector_bits]
                total.value += intrinsic(name, f"float32x{width}", entries, index)
