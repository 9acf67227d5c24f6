"""The microkernel of a Winograd convolution: one small plain convolution for each product."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import InputFormat, Microkernel, Result, Tile
from qcompile.codegen.microkernels.cost import EPILOGUE_INSTRUCTIONS, InnerLoop
from qcompile.codegen.microkernels.filters import share_of_rows_inside
from qcompile.codegen.microkernels.products import instructions_for
from qcompile.codegen.microkernels.sums import Span, Sums
from qcompile.codegen.microkernels.winograd.arithmetic import WinogradArithmetic
from qcompile.codegen.microkernels.winograd.axis import apply_matrix
from qcompile.codegen.microkernels.winograd.inputs import TransformedInputs
from qcompile.codegen.storage.operands import PackedWeights, Scratch, Weights
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import Builder, Expr, Memory, cast, like, reinterpret, splat, tile_start
from qcompile.common.integers import ceil_div
from qcompile.ir import Node, ops

PATCHES = ((1, 2), (1, 3), (1, 4), (1, 5), (2, 2), (2, 4), (4, 4))
TRANSFORM_INSTRUCTIONS = 5  # for each product along each axis, with its load and its store
PRODUCT_CYCLES = 12  # to start and end one product's loop


class Winograd(WinogradArithmetic):
    family = "winograd"

    @classmethod
    def variants(cls, node: Node, isa: InstructionSet) -> Iterable[Microkernel]:
        conv = node.op
        if not isinstance(conv, ops.Conv) or conv.groups > 1 or conv.window.size[1] == 1:
            return []
        return [cls(node, each, patch) for each in instructions_for(node, isa) for patch in PATCHES]

    @property
    def name(self) -> str:
        return "{}-{}x{}/{}".format(self.family, *self.patch, self.instruction.name)

    @property
    def input_format(self) -> InputFormat:
        (top, bottom), (left, right) = self.conv.window.padding
        bottom += 0 if self.vertical.is_plain else self.vertical.spare_inputs
        halo = (top, bottom), (left, right + self.horizontal.spare_inputs)
        if self._is_gapless:
            return InputFormat(replace(self.encoding, gapless=True), 1, halo)
        return InputFormat(self.encoding, self.instruction.slice_depth, halo)

    @cached_property
    def input_stage(self) -> TransformedInputs:  # type: ignore[override]
        dtype, depth = self.instruction.input_dtype, self.instruction.slice_depth
        lanes = self.isa.vector_bits // (8 * np.dtype(dtype).itemsize)
        addends = self._offsets - self.encoding.zero * self._input_bounds[2]
        widening = np.dtype(dtype).itemsize / np.dtype(self.encoding.dtype).itemsize
        growth = widening * self._products / (self.patch[0] * self.patch[1])
        return TransformedInputs(
            self.node, self.vertical, self.horizontal, dtype, lanes, depth, growth, addends
        )

    @cached_property
    def inner_loop(self) -> InnerLoop:
        vertical, horizontal, core = self.vertical, self.horizontal, self.isa.core
        loop = self.loop_over(len(self._filter_matrix) * self._filters.slices, self._first_run)
        rows = (
            self.node.input.type.shape[0] if vertical.is_plain else self.grid[0] * vertical.phases
        )
        vectors = ceil_div(
            horizontal.phases * self.node.input.type.channels, self.input_stage.lanes
        )
        per_product = TRANSFORM_INSTRUCTIONS * (1 if vertical.is_plain else 1.7)
        inputs = rows * self.grid[1] * vectors * self._products
        outputs = self.patch[0] * self.patch[1]
        skipped = (1 - 1 / horizontal.phases * horizontal.last_phases) / horizontal.products
        can_skip = vertical.is_plain and not self._offsets.any()
        return replace(
            loop,
            multiplies=loop.multiplies * (1 - skipped),
            others=loop.others * (1 - skipped),
            finish_instructions=self._products * per_product
            + outputs * (EPILOGUE_INSTRUCTIONS + 2),
            restart_cycles=self._products * PRODUCT_CYCLES,
            stage_cycles=2 * core.cycles(others=inputs * per_product),
            visited_rows=share_of_rows_inside(self.node) if can_skip else None,
        )

    def pack(self) -> Weights:
        """The plain weights are stored, since the transformed ones are several times larger."""
        packed = self._arrange(self.conv.values.astype(self.instruction.weight_dtype))
        return Weights(packed, made_bytes=self.blocks * self.inner_loop.block_bytes)

    def make_weights(self, k: Builder) -> None:
        dtype = self.instruction.weight_dtype
        exact = "float64" if self.instruction.is_float else "int16"
        (made, taps), lanes = (
            self._filter_matrix.shape,
            self.width * self.instruction.inputs_per_lane,
        )
        size = self.weights.packed[0].size // taps
        # Each row of the matrix as its few factors that are not zero, and their taps.
        count = int(np.count_nonzero(self._filter_matrix, axis=1).max())
        used = np.argsort(self._filter_matrix == 0, axis=1, kind="stable")[:, :count]
        factors = k.table(np.take_along_axis(self._filter_matrix, used, 1).astype(exact))
        packed = k.memory(PackedWeights(self.weights), dtype)
        with k.loop(self.blocks) as block, k.loop(made) as row, k.loop(size // lanes) as part:
            total = k.variable(splat(0, lanes, exact))
            with k.loop(count) as term:
                tap = k.look_up(used.ravel(), row * count + term)
                weight = cast(packed.load((block * taps + tap) * size + part * lanes, lanes), exact)
                total.value += weight * splat(factors.load(row * count + term), lanes)
            place = (block * made + row) * size + part * lanes
            k.memory(self.weights, dtype).store(place, cast(total.value, dtype))

    def compute(self, tile: Tile) -> None:
        k, horizontal, shape = tile.k, self.horizontal, tile.shape
        size = shape.pixels * shape.blocks * self._products * self.width
        products = k.memory(Scratch(4 * size), self.instruction.sum_dtype)
        is_short = horizontal.last_phases < horizontal.phases
        with k.loop(self.vertical.products) as row:
            with k.loop(horizontal.products - is_short) as column:
                self._multiply(tile, row, column, horizontal.phases, products)
            if is_short:
                self._multiply(tile, row, horizontal.products - 1, horizontal.last_phases, products)
        with k.loop(shape.rows) as y, k.loop(shape.columns) as x, k.loop(shape.blocks) as block:
            cell = (y * shape.columns + x) * shape.blocks + block
            own = products.at(k.let(cell * self.width))
            self._combine(tile, own, tile.top + y, tile.left + x, tile.first_block + block)

    def _multiply(self, tile: Tile, row: Expr, column: Expr, phases: int, into: Memory) -> None:
        """One product for the whole tile, over so many of the phases along a row."""
        k, instruction, vertical, stage = tile.k, self.instruction, self.vertical, self.input_stage
        depth, slices = instruction.slice_depth, self._filters.slices
        visited = slices
        if self._is_gapless:
            visited, phases = ceil_div(phases * self.node.input.type.channels, depth), 1
        if vertical.is_plain:
            lines = Span(vertical.size, *self.window_rows(tile))
        else:
            counts = [vertical.phases] * (vertical.products - 1) + [vertical.last_phases]
            lines = Span(vertical.phases, k.look_up(counts, row))
        product = row * self.horizontal.products + column
        zero = splat(0, self.width, instruction.sum_dtype)
        sums = Sums(k, instruction, tile.shape.pixels, [zero] * tile.shape.blocks)
        # Fewer slices may not make runs longer than those that were checked.
        run = (
            self._run
            if visited == slices or not instruction.narrow_dtype
            else min(self._run, visited)
        )
        with sums.loops(lines, Span(self._phases, phases), visited, run) as (line, phase, part):
            number = k.let(
                ((product * vertical.phases + line) * self._phases + phase) * slices + part
            )
            self.prefetch_weights(tile, number)
            memory = k.memory(self.weights, instruction.weight_dtype)
            firsts = (block * self.inner_loop.slices + number for block in tile.blocks)
            weights = [memory.at(first * (self.width * depth)) for first in firsts]

            patch_size = stage.patch_size(tile.source)
            at = (column * stage.patches + tile.left) * patch_size
            at = k.let(at + phase * tile.source.layout.pitch + part * depth)
            inputs = []
            for y in range(tile.shape.rows):
                if vertical.is_plain:
                    start = tile.staged_row((tile.top + y) * vertical.stride + line)
                else:
                    offset = (row * vertical.phases + line) * stage.line_size(tile.source)
                    start = tile.staged_row(tile.top + y).at(offset)
                inputs += [start.at(at + x * patch_size) for x in range(tile.shape.columns)]
            instruction.add_slice(k, sums.cells, inputs, weights)
        totals = [total for totals in sums.values for total in totals]
        for cell, total in enumerate(totals):
            into.store((product * len(totals) + cell) * self.width, total)

    def _combine(self, tile: Tile, products: Memory, y: Expr, x: Expr, block: Expr) -> None:
        """The outputs of one block of one patch, from its products."""
        k, width, columns = tile.k, self.width, self.horizontal.products
        stride = tile.shape.pixels * tile.shape.blocks * width
        (_, down), (_, across) = self._matrices

        def load(row: int, column: int) -> Expr:
            value = products.load((row * columns + column) * stride, width)
            return k.let(value if self.instruction.is_float else reinterpret(value, "uint32"))

        halfway = [
            apply_matrix(k, down, [load(row, column) for row in range(self.vertical.products)])
            for column in range(columns)
        ]
        top = k.let(tile_start(y, self.patch[0], self.node.type.shape[0]))
        left = k.let(tile_start(x, self.patch[1], self.node.type.shape[1]))
        tile.finish(
            [
                Result(top + i, left + j, block, self._unscaled(k, value, i, j, block))
                for i, values in enumerate(zip(*halfway, strict=True))
                for j, value in enumerate(apply_matrix(k, across, values))
            ]
        )

    def _unscaled(self, k: Builder, value: Expr, row: int, column: int, block: Expr) -> Expr:
        if self.instruction.is_float:
            return value
        if self._offsets.any():
            excess = k.table(self._excess[row, column]).load(block * self.width, self.width)
            value = value - reinterpret(cast(excess, "int32"), "uint32")
        # An odd factor has an inverse modulo 2^32, and a shift undoes the rest.
        even = self._scale & -self._scale
        if (odd := self._scale // even) > 1:
            inverse = np.uint32(pow(odd, -1, 2**32)).view(np.int32)
            value = value * reinterpret(splat(int(inverse), self.width, "int32"), "uint32")
        value = reinterpret(value, "int32")
        return value >> like(value, even.bit_length() - 1)
