"""Inner loops that count differing bits.

Write an input as `low + sum(a[i] * bit[i])`, and twice a weight as `sum(b[j] * (2 * bit[j] - 1))`.
If X[i, j] counts the places where input plane i differs from weight plane j, and T[j] counts the
bits set in weight plane j, the dot product is

    low * sum(weights) + sum(a[i] * b[j] * (T[j] - X[i, j])) / 2

Only X depends on the input. Padding holds clear bits, which read as `low`; leaving the padded taps
out of `sum(weights)` turns them into zeros, so each kind of border has a constant of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from qcompile.codegen.microkernels.base import InputFormat, Microkernel, Tile, each_cell
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.filters import FilterBlocks, share_of_rows_inside
from qcompile.codegen.storage.operands import Weights
from qcompile.codegen.tir import (
    Expr,
    Variable,
    cast,
    divide,
    minimum,
    narrowest,
    popcount,
    splat,
)
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Bits
from qcompile.ir.planes import Planes, decompose_centred
from qcompile.ir.types import WORD_BITS

MOST_PLANE_PAIRS = 12
Cells = dict[tuple[int, int], Expr]


@dataclass(frozen=True)
class Reader:
    """Loads the operands of one pair of planes. A position counts slices along the whole window."""

    count: int
    visited: tuple[Expr, Expr]  # how many positions the tile must visit, and the first
    inputs: Callable[[Expr], list[Expr]]  # a scalar for each pixel
    weights: Callable[..., list[Expr]]  # a vector for each block


class PopcountKernel(Microkernel):
    arithmetic = "popcount"
    load_bits: ClassVar[int] = WORD_BITS
    """The input channels in a slice, which one load brings."""
    lane_bits: ClassVar[int] = WORD_BITS
    """The weights that a lane holds."""

    def count(self, tile: Tile, read: Reader) -> Cells:
        """Emit the loop over the window, and return each cell's X as 32-bit lanes."""
        raise NotImplementedError

    @property
    def register_dtype(self) -> str:
        """Of the three operands of `multiply_add`."""
        return "uint32"

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return total + popcount(x ^ w)

    def applies(self) -> bool:
        return (
            isinstance(self.node.input.type.element, Bits) and self.plane_pairs <= MOST_PLANE_PAIRS
        )

    @cached_property
    def input_planes(self) -> Planes:
        return Bits(self.node.input.type.levels).planes

    @cached_property
    def weight_planes(self) -> Planes:
        return decompose_centred(self.conv.codebook.levels)

    @property
    def plane_pairs(self) -> int:
        return len(self.input_planes) * len(self.weight_planes)

    @property
    def is_masked(self) -> bool:
        """Whether a word can hold inputs outside a lane's group. An extra plane then hides them."""
        outputs, inputs = self.node.type.channels // self.conv.groups, self.conv.weight.shape[3]
        return self.conv.groups > 1 and bool(outputs % self.width or inputs % self.load_bits)

    @property
    def stored_planes(self) -> int:
        return len(self.weight_planes) + self.is_masked

    @cached_property
    def filters(self) -> FilterBlocks:
        return FilterBlocks(self.conv.weight.shape, self.conv.groups, self.width, self.load_bits)

    @property
    def positions(self) -> int:
        """The slices in the window, for one pair of planes."""
        return self.conv.window.taps * self.filters.slices

    @property
    def input_format(self) -> InputFormat:
        return replace(super().input_format, channel_multiple=self.load_bits)

    def loop_of(self, instructions: float) -> InnerLoop:
        """The cost of a loop with so many instructions for each slice and register."""
        lane_bytes = self.load_bits // self.lane_bits * ceil_div(self.lane_bits, 8)
        return InnerLoop(
            self.positions * self.plane_pairs,
            block_bytes=self.positions * self.stored_planes * self.width * lane_bytes,
            multiplies=0,
            others=instructions + self.is_masked,
            latency=2,
            finish_instructions=8 + 3 * self.plane_pairs,
            registers_per_block=self.width // self.isa.lanes,
            spare_registers=3,
            most_blocks=8 if self.conv.groups == 1 else 1,
        )

    def pack(self) -> Weights:
        """[block, row, column, slice, part of the slice, plane, lane]"""
        planes = list(self.weight_planes.bits.T.astype(np.uint8))
        if self.is_masked:
            planes.append(np.ones_like(planes[0]))
        indices = self.conv.codebook.indices
        bits = [self.filters.arrange(plane[indices], self.lane_bits) for plane in planes]
        packed = np.packbits(np.stack(bits, axis=-3), axis=-1, bitorder="little")
        return Weights(packed.view(f"uint{8 * packed.shape[-1]}")[..., 0])

    @cached_property
    def products(self) -> Array:
        """a[i] * b[j] as [pair, 1 or outputs]."""
        a, b = self.input_planes.weights[0], self.weight_planes.weights.T
        return (a[:, None, None] * b).reshape(self.plane_pairs, -1)

    def borders(self, skipping: bool) -> tuple[Array, Array, Array]:
        """Each output row's kind, each column's kind, and twice the constant for each pair.

        With `skipping`, the window's rows that lie in the padding are not counted at all.
        """
        codebook, low = self.conv.codebook, self.node.input.type.levels[0]
        kinds, inside = [], []
        for axis, length in enumerate(self.node.input.type.shape[:2]):
            taps = np.array(self.conv.window.positions(axis, length))
            valid = (taps >= 0) & (taps < length) | (low == 0 and not (skipping and axis == 0))
            distinct, kind = np.unique(valid, axis=0, return_inverse=True)
            kinds.append(kind.ravel())
            inside.append(distinct.astype(np.int64))
        tap_sums = codebook.values.sum(axis=3, dtype=np.int64)
        sums = np.einsum("ry,cx,oyx->rco", *inside, tap_sums)
        # Twice a weight is the weighted sum of its planes, so sum(b[j] * T[j]) needs no counting.
        per_row = self.conv.fan_in // self.conv.window.size[0]
        set_bits = tap_sums.sum(2).T + per_row * self.weight_planes.weights.sum(1) // 2
        counted = (inside[0] | (not skipping)) @ set_bits
        return (
            kinds[0],
            kinds[1],
            2 * low * sums + self.input_planes.weights.sum() * counted[:, None],
        )

    def compute(self, tile: Tile) -> None:
        k = tile.k
        row_kinds, column_kinds, constants = self.borders(self.inner_loop.skips_rows(tile.shape))
        halve_last = bool((self.products % 2).any() or (constants % 2).any())
        constants, products = (x if halve_last else x // 2 for x in (constants, self.products))

        counted = self._weighted_counts(tile, products)
        table = k.table(narrowest(self.by_block(constants)))
        results: list[list[Expr]] = []
        for p, (y, x) in enumerate(tile.pixels):
            kind = k.look_up(row_kinds * constants.shape[1], y) + k.look_up(column_kinds, x)
            results.append([])
            for b, block in enumerate(tile.blocks):
                constant = table.load((kind * self.blocks + block) * self.width, self.width)
                total = cast(constant, "int32") - counted[p, b]
                results[p].append(total >> splat(1, self.width, "int32") if halve_last else total)
        tile.finish_all(results)

    def _weighted_counts(self, tile: Tile, products: Array) -> Cells:
        k = tile.k
        totals = {cell: k.variable(splat(0, self.width, "int32")) for cell in each_cell(tile)}
        with k.loop(self.plane_pairs) as pair:
            counts = self.count_planes(tile, *divide(pair, len(self.weight_planes)))
            for (p, b), count in counts.items():
                if products.shape[1] == 1:
                    factor = k.look_up(products[:, 0], pair)
                else:
                    at = (pair * self.blocks + tile.blocks[b]) * self.width
                    factors = k.table(narrowest(self.by_block(products)))
                    factor = cast(factors.load(at, self.width), "int32")
                totals[p, b].value += cast(count, "int32") * factor
        return {cell: total.value for cell, total in totals.items()}

    def count_planes(self, tile: Tile, input_plane: Expr, weight_plane: Expr) -> Cells:
        """Each cell's X for one pair of planes."""
        return self.count(tile, self._reader(tile, input_plane, weight_plane))

    def _reader(self, tile: Tile, input_plane: Expr, weight_plane: Expr) -> Reader:
        k, layout, window = tile.k, tile.source.layout, self.conv.window
        per_word, parts = WORD_BITS // self.load_bits, self.load_bits // self.lane_bits
        source = k.memory(tile.source, f"uint{self.load_bits}")
        weights = k.memory(self.weights, "uint32" if self.lane_bits == WORD_BITS else "int8")
        rows, columns = np.indices(window.size)
        taps = rows * window.dilation[0] * layout.row_stride
        taps += columns * window.dilation[1] * layout.pixel_stride
        offsets = (taps.reshape(-1, 1) * per_word + np.arange(self.filters.slices)).ravel()
        top = tile.top * window.stride[0] - window.padding[0][0]
        left = tile.left * window.stride[1] - window.padding[1][0]
        start = (layout.offset(top, left) + input_plane * layout.pitch) * per_word
        if self.conv.groups > 1:  # a tile then has one block
            start += k.look_up(self.filters.first_slices, tile.first_block)
        corners = [
            (y * window.stride[0] * layout.row_stride + x * window.stride[1] * layout.pixel_stride)
            * per_word
            for y, x in np.ndindex(tile.shape.rows, tile.shape.columns)
        ]
        start = k.let(start)

        def inputs(position: Expr) -> list[Expr]:
            pair = input_plane * len(self.weight_planes) + weight_plane
            self.prefetch_weights(tile, pair * len(offsets) + position)
            offset = k.let(k.look_up(offsets, position) + start)
            return [source.load(offset + corner) for corner in corners]

        def load_weights(
            position: Expr,
            part: int = 0,
            plane: Expr = weight_plane,
            first_lane: int = 0,
            lanes: int = self.width,
        ) -> list[Expr]:
            firsts = ((block * len(offsets) + position) * parts + part for block in tile.blocks)
            places = ((first * self.stored_planes + plane) * self.width for first in firsts)
            return [k.let(weights.load(place + first_lane, lanes)) for place in places]

        per_row = len(offsets) // window.size[0]
        count, first = self.window_rows(tile)
        return Reader(len(offsets), (count * per_row, first * per_row), inputs, load_weights)

    def differences(
        self, tile: Tile, read: Reader, position: Expr
    ) -> Iterator[tuple[tuple[int, int], Expr]]:
        """For each cell, a word of input XOR its weights."""
        words, w = read.inputs(position), read.weights(position)
        masks = read.weights(position, plane=self.stored_planes - 1) if self.is_masked else None
        for p, b in each_cell(tile):
            difference = splat(words[p], self.width) ^ w[b]
            yield (p, b), difference & masks[b] if masks else difference

    def zeros(self, tile: Tile, dtype: str, lanes: int) -> dict[tuple[int, int], Variable]:
        return {cell: tile.k.variable(splat(0, lanes, dtype)) for cell in each_cell(tile)}

    @contextmanager
    def chunks(self, tile: Tile, read: Reader, most: int) -> Iterator[tuple[Expr, Expr]]:
        """Cuts the visited positions into runs of at most `most`; yields a length and a start."""
        count, first = read.visited
        runs = ceil_div(read.count, most)
        length = ceil_div(read.count, runs)
        per_row = read.count // self.conv.window.size[0]
        skips_rows = self.inner_loop.skips_rows(tile.shape)
        always_whole = (per_row if skips_rows else read.count) % length == 0
        with tile.k.loop(divide(count + length - 1, length)[0]) as chunk:
            done = chunk * length
            yield (length if always_whole else minimum(length, count - done)), first + done


class WordPopcount(PopcountKernel):
    """XOR, count and add on 32-bit lanes. LLVM expands a count that the CPU lacks."""

    family = "popcount-words"

    @cached_property
    def inner_loop(self) -> InnerLoop:
        can_count = self.isa.has("avx512vpopcntdq") or (self.isa.has("zbb") and self.isa.is_scalar)
        loop = self.loop_of(3 if can_count else 13)
        return replace(loop, visited_rows=share_of_rows_inside(self.node))

    def count(self, tile: Tile, read: Reader) -> Cells:
        totals = self.zeros(tile, "uint32", self.width)
        with tile.k.loop(*read.visited) as position:
            for cell, difference in self.differences(tile, read, position):
                totals[cell].value += popcount(difference)
        return {cell: total.value for cell, total in totals.items()}
