"""Depthwise convolutions on NEON's bytes. Every lane reads its own input."""

from collections.abc import Callable, Iterable
from functools import cache, cached_property, reduce
from operator import add
from typing import ClassVar

import numpy as np

from qcompile.codegen.microkernels.base import InputFormat, Microkernel, Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.depthwise import SlidingLoop, is_depthwise
from qcompile.codegen.microkernels.instructions import Instruction
from qcompile.codegen.microkernels.instructions.arm import DotProduct, PairedBytes, byte_products
from qcompile.codegen.microkernels.products import ProductKernel, instructions_for
from qcompile.codegen.storage.operands import Weights
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import Expr, Memory, cast, interleave, reinterpret
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Node

LARGEST_WINDOW = 5  # every tap is unrolled


class _NeonDepthwise(ProductKernel):
    instruction_kind: ClassVar[type[Instruction]]

    @classmethod
    def variants(cls, node: Node, isa: InstructionSet) -> Iterable[Microkernel]:
        usable = instructions_for(node, isa)
        return [cls(node, each) for each in usable if type(each) is cls.instruction_kind]

    def applies(self) -> bool:
        is_small = max(self.conv.window.size) <= LARGEST_WINDOW
        return is_depthwise(self.node) and is_small and self.is_exact()

    @property
    def input_format(self) -> InputFormat:
        return InputFormat(self.encoding, self.width, self.conv.window.padding)

    @property
    def taps(self) -> Array:
        """The weights as [block, row, column, lane]."""
        padded = self.by_block(self.conv.values[..., 0].transpose(1, 2, 0).astype(np.int8))
        return padded.reshape(*self.conv.window.size, self.blocks, -1).transpose(2, 0, 1, 3)

    def loop_of(self, steps_per_row: int, **costs: float) -> InnerLoop:
        window = self.conv.window
        return SlidingLoop(
            window.size[0] * steps_per_row,
            block_bytes=self.weights.packed[0].nbytes,
            registers_per_block=self.instruction.registers,
            most_blocks=1,
            window=window,
            words_per_row=steps_per_row,
            **costs,  # type: ignore[arg-type]
        )

    def input_reader(self, tile: Tile) -> Callable[[int, int], Expr]:
        """Loads the tile's block at a row and column from its first window's corner, once each."""
        k, window, layout = tile.k, self.conv.window, tile.source.layout
        top = tile.top * window.stride[0] - window.padding[0][0]
        left = tile.left * window.stride[1] - window.padding[1][0]

        @cache
        def input_row(row: int) -> Memory:
            start = k.let(layout.offset(top + row, left) + tile.first_block * self.width)
            return k.memory(tile.source, "int8").at(start)

        @cache
        def input_at(row: int, column: int) -> Expr:
            return k.let(input_row(row).load(column * layout.pixel_stride, self.width))

        return input_at

    def weight_reader(self, tile: Tile) -> Callable[..., Expr]:
        """Loads the vector at an index of the block's packed weights, once each."""
        k, packed = tile.k, self.weights.packed[0]
        block = k.memory(self.weights, "int8").at(k.let(tile.first_block * packed.size))

        @cache
        def weight_at(*index: int) -> Expr:
            start = np.ravel_multi_index((*index, 0), packed.shape)
            return k.let(block.load(int(start), packed.shape[-1]))

        return weight_at


class PairedTaps(_NeonDepthwise):
    """Two taps' products add up in 16 bits, and are then widened."""

    family = "depthwise-pairs"
    instruction_kind = PairedBytes

    @cached_property
    def inner_loop(self) -> InnerLoop:
        columns, spare = self.conv.window.size[1], self.isa.registers // 2
        return self.loop_of(
            columns, multiplies=0.5, others=0.55, slide_instructions=0, spare_registers=spare
        )

    def pack(self) -> Weights:
        return Weights(np.ascontiguousarray(self.taps))

    def compute(self, tile: Tile) -> None:
        input_at, weight_at = self.input_reader(tile), self.weight_reader(tile)
        window, initial, sums = self.conv.window, self.initial_sum(tile, tile.first_block), []
        for pixel in np.ndindex(tile.shape.rows, tile.shape.columns):
            products = []
            for tap in np.ndindex(*window.size):
                place = np.multiply(pixel, window.stride) + np.multiply(tap, window.dilation)
                products.append(byte_products(self.isa, input_at(*place.tolist()), weight_at(*tap)))
            total = tile.k.variable(initial)
            for first in range(0, len(products), 2):
                total.value += cast(reduce(add, products[first : first + 2]), "int32")
            sums.append([total.value])
        tile.finish_all(sums)


class ZippedTaps(_NeonDepthwise):
    """Four neighbouring columns are zipped into each lane, as a word for a dot product.

    Words start at even columns only. A window that starts at an odd one has weights that are
    shifted by a place, so two outputs share each word, and two words share each pair of columns.
    """

    family = "depthwise-zipped"
    instruction_kind = DotProduct

    def applies(self) -> bool:
        return super().applies() and self.conv.window.dilation[1] == 1

    @property
    def _shifts(self) -> int:
        return 1 + self.conv.window.stride[1] % 2

    @property
    def _words(self) -> int:
        """In a row of the window."""
        return ceil_div(self.conv.window.size[1] + self._shifts - 1, 4)

    @cached_property
    def inner_loop(self) -> InnerLoop:
        return self.loop_of(self._words, slide_instructions=0.75, spare_registers=6)

    def pack(self) -> Weights:
        """[block, row, shift, word, lane and its four taps]"""
        blocks, rows, columns, width = self.taps.shape
        shifted = np.zeros((blocks, rows, self._shifts, 4 * self._words, width), np.int8)
        for shift in range(self._shifts):
            shifted[:, :, shift, shift : shift + columns] = self.taps
        words = shifted.reshape(blocks, rows, self._shifts, self._words, 4, width).swapaxes(-1, -2)
        return Weights(words.reshape(*words.shape[:4], -1))

    def compute(self, tile: Tile) -> None:
        k, window, shape = tile.k, self.conv.window, tile.shape
        input_at, weight_at = self.input_reader(tile), self.weight_reader(tile)
        # Columns past the last window have weights of zero, and may lie outside the buffer.
        last = (shape.columns - 1) * window.stride[1] + window.size[1] - 1

        @cache
        def pair_at(row: int, column: int) -> Expr:
            inputs = [input_at(row, min(column + n, last)) for n in (0, 1)]
            return k.let(reinterpret(interleave(inputs), "int16"))

        @cache
        def word_at(row: int, column: int) -> Expr:
            pairs = [pair_at(row, column), pair_at(row, column + 2)]
            return k.let(reinterpret(interleave(pairs), "int8"))

        initial = self.initial_sum(tile, tile.first_block)
        sums = {pixel: k.variable(initial) for pixel in np.ndindex(shape.rows, shape.columns)}
        # Going by input row lets each row's words leave the registers before the next is read.
        uses = sorted(
            (y * window.stride[0] + tap * window.dilation[0], x, y, tap)
            for y, x, tap in np.ndindex(shape.rows, shape.columns, window.size[0])
        )
        for row, x, y, tap in uses:
            total, shift = sums[y, x], x * window.stride[1] % 2
            for word in range(self._words):
                inputs = word_at(row, x * window.stride[1] - shift + 4 * word)
                weights = weight_at(tap, shift, word)
                total.value = self.instruction.multiply_add(total.value, inputs, weights)
        tile.finish_all([[total.value] for total in sums.values()])
