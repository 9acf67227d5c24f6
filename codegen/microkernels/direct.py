"""The plain convolution: every slice of the window, for every output."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import InputFormat, Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.filters import FilterBlocks, share_of_rows_inside
from qcompile.codegen.microkernels.products import ProductKernel
from qcompile.codegen.microkernels.sums import Span, Sums, longest_run
from qcompile.codegen.storage.operands import PackedWeights, Weights
from qcompile.codegen.tir import Builder, Expr, Memory, cast
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Node, ops

MOST_GAPLESS_CHANNELS = 3


class Direct(ProductKernel):
    family = "direct"

    def applies(self) -> bool:
        return self.is_exact() and not self.reads_spare_floats and self._first_run != 0

    @cached_property
    def filters(self) -> FilterBlocks:
        shape, depth = self.conv.weight.shape, self.instruction.slice_depth
        return FilterBlocks(shape, self.conv.groups, self.width, depth)

    @property
    def input_format(self) -> InputFormat:
        return InputFormat(self.encoding, self.instruction.slice_depth, self.conv.window.padding)

    def arrange(self, values: Array, zero: int = 0) -> Array:
        shaped = values.reshape(-1, *self.filters.shape[1:])
        return self.instruction.arrange(self.filters, shaped, zero)

    @cached_property
    def _first_run(self) -> int | None:
        """The first block's run of narrow sums, which stands for all in the cost."""
        if not self.instruction.narrow_dtype:
            return None
        first_block = self.arrange(self.conv.values[: self.width])
        return longest_run(self.instruction, first_block, self.stored_range)

    @cached_property
    def run(self) -> int:
        if not self.instruction.narrow_dtype:
            return self.inner_loop.slices
        return longest_run(self.instruction, self.arrange(self.conv.values), self.stored_range)

    @cached_property
    def inner_loop(self) -> InnerLoop:
        _, rows, columns, _ = self.filters.shape
        loop = self.loop_over(rows * columns * self.filters.slices, self._first_run)
        return replace(
            loop,
            most_blocks=loop.most_blocks if self.conv.groups == 1 else 1,
            visited_rows=None if self.encoding.zero else share_of_rows_inside(self.node),
        )

    def pack(self) -> Weights:
        if not self.has_levels_by_filter:
            return Weights(self.arrange(self.conv.values.astype(self.instruction.weight_dtype)))
        # The values of all filters together are too many to compress, so indices are stored.
        codebook = self.conv.codebook
        indices = self.arrange(codebook.indices.astype(np.int16), zero=codebook.levels.shape[1])
        return Weights(indices, made_bytes=self.blocks * self.inner_loop.block_bytes)

    def make_weights(self, k: Builder) -> None:
        """Look each index up in its filter's levels, after which comes a zero."""
        levels = np.pad(self.by_block(self.conv.codebook.levels.T).T, [(0, 0), (0, 1)])
        table, dtype = k.table(levels.astype(np.int16)), self.instruction.weight_dtype
        per_lane = self.instruction.inputs_per_lane
        parts = self.weights.packed[0].size // (self.width * per_lane)
        with (
            k.loop(self.blocks) as block,
            k.loop(parts) as part,
            k.loop(self.width) as lane,
            k.loop(per_lane) as within,
        ):
            at = k.let(((block * parts + part) * self.width + lane) * per_lane + within)
            index = cast(k.memory(PackedWeights(self.weights), "int16").load(at), "int32")
            level = table.load((block * self.width + lane) * levels.shape[1] + index)
            k.memory(self.weights, dtype).store(at, cast(level, dtype))

    def compute(self, tile: Tile) -> None:
        sums = self.start_sums(tile)
        with self.each_slice(tile, sums) as (inputs, weights):
            self.instruction.add_slice(tile.k, sums.cells, inputs, weights)
        tile.finish_all(sums.values)

    def start_sums(self, tile: Tile) -> Sums:
        initial = [self.initial_sum(tile, block) for block in tile.blocks]
        return Sums(tile.k, self.instruction, tile.shape.pixels, initial)

    @contextmanager
    def each_slice(self, tile: Tile, sums: Sums) -> Iterator[tuple[list[Memory], list[Memory]]]:
        """Loops over the window; yields where each pixel's inputs and each block's weights are."""
        k, (_, rows, columns, _), slices = tile.k, self.filters.shape, self.filters.slices
        # With groups a tile has one block.
        first = (
            k.look_up(self.filters.first_slices, tile.first_block) if self.conv.groups > 1 else 0
        )
        visited = Span(rows, *self.window_rows(tile))
        with sums.loops(visited, Span.whole(columns), slices, self.run) as (row, column, part):
            number = k.let((row * columns + column) * slices + part)
            self.prefetch_weights(tile, number)
            weights = [self.slice_of(k, b * self.inner_loop.slices + number) for b in tile.blocks]
            yield self.inputs_at(tile, row, column, part + first), weights

    def slice_of(self, k: Builder, number: Expr) -> Memory:
        """The weights of one slice, counted through all blocks."""
        weights = k.memory(self.weights, self.instruction.weight_dtype)
        return weights.at(number * (self.width * self.instruction.slice_depth))

    def inputs_at(self, tile: Tile, row: Expr, column: Expr, part: Expr) -> list[Memory]:
        """For each pixel, one slice at one tap of its window."""
        window, layout = self.conv.window, tile.source.layout
        source = tile.k.memory(tile.source, self.encoding.dtype)
        y = tile.top * window.stride[0] - window.padding[0][0] + row * window.dilation[0]
        x = tile.left * window.stride[1] - window.padding[1][0] + column * window.dilation[1]
        channel = part * self.instruction.slice_depth
        if layout.ring:
            rows = (y + n * window.stride[0] for n in range(tile.shape.rows))
            starts = [tile.k.let(layout.offset(each, x) + channel) for each in rows]
        else:
            first = tile.k.let(layout.offset(y, x) + channel)
            starts = [
                first + n * window.stride[0] * layout.row_stride for n in range(tile.shape.rows)
            ]
        step = window.stride[1] * layout.pixel_stride
        return [source.at(start + n * step) for start in starts for n in range(tile.shape.columns)]


def can_be_gapless(node: Node) -> bool:
    """Only an epilogue that holds a whole pixel in one vector can store it without a gap."""
    return isinstance(node.op, ops.Elementwise) and node.type.channels <= MOST_GAPLESS_CHANNELS


class Gapless(Direct):
    """For an image's few channels: reads a row of the window as one run of values.

    Three channels fill only three quarters of a slice of four, and one channel a quarter. With no
    gaps between pixels, a slice carries on into the next pixel instead.
    """

    family = "gapless"

    def applies(self) -> bool:
        is_plain = self.conv.groups == self.conv.window.dilation[1] == 1
        return is_plain and self.has_gaps and can_be_gapless(self.node.input) and super().applies()

    @cached_property
    def filters(self) -> FilterBlocks:
        outputs, rows, columns, inputs = self.conv.weight.shape
        shape = outputs, rows, 1, columns * inputs
        return FilterBlocks(shape, 1, self.width, self.instruction.slice_depth)

    @property
    def input_format(self) -> InputFormat:
        """The halo has room for the end of the last slice, whose weights are zero."""
        rows, (before, after) = self.conv.window.padding
        values = self.filters.slices * self.instruction.slice_depth
        spare = ceil_div(values, self.node.input.type.channels) - self.conv.window.size[1]
        return InputFormat(replace(self.encoding, gapless=True), 1, (rows, (before, after + spare)))
