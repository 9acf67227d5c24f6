"""Convolutions with one input channel to each output, so that every lane reads its own input.

An instruction that multiplies several inputs to a lane gets neighbouring taps of one row. Such a
word of taps slides along the row: the oldest input leaves it as a new one comes in. Each word then
serves every output of the tile whose window has it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import InputFormat, Tile
from qcompile.codegen.microkernels.cost import TILE_CYCLES, InnerLoop, TileShape
from qcompile.codegen.microkernels.products import ProductKernel
from qcompile.codegen.microkernels.sums import Sums, longest_run
from qcompile.codegen.storage.operands import Weights
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import Builder, Expr, Memory, cast, like, reinterpret
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Node, Window, ops

MOST_UNROLLED_ROWS = 5
MOST_UNROLLED_PRODUCTS = 256
SLIDE_INSTRUCTIONS = 3  # to widen, shift and insert; one permutation of bytes is slower


@dataclass(frozen=True, kw_only=True)
class SlidingLoop(InnerLoop):
    window: Window
    words_per_row: int
    slide_instructions: float

    def tile_shapes(
        self, isa: InstructionSet, grid: tuple[int, int], layer_blocks: int
    ) -> Iterator[TileShape]:
        is_unrolled = self.window.size[0] <= MOST_UNROLLED_ROWS
        products = self.slices if is_unrolled else self.words_per_row
        for shape in super().tile_shapes(isa, grid, layer_blocks):
            is_small = shape.pixels * products <= MOST_UNROLLED_PRODUCTS or shape.pixels == 1
            if is_small and (is_unrolled or shape.rows == 1):
                yield shape

    def tile_cycles(self, isa: InstructionSet, shape: TileShape) -> float:
        rows, columns = (
            min((count - 1) * self.window.stride[axis] + self.window.extent(axis), count * taps)
            for axis, (count, taps) in enumerate(
                zip((shape.rows, shape.columns), self.window.size, strict=True)
            )
        )
        loads, products = rows * columns, shape.pixels * self.slices
        others = products * self.others + loads * self.slide_instructions
        others += shape.pixels * self.finish_instructions
        arithmetic = isa.core.cycles(products * self.multiplies, others)
        cycles = max(arithmetic, loads / isa.core.load_units) + loads * isa.core.load_cycles
        return self.registers_per_block * cycles + TILE_CYCLES


def is_depthwise(node: Node) -> bool:
    assert isinstance(node.op, ops.Convolution)
    return 1 < node.op.groups == node.type.channels == node.input.type.channels


class Depthwise(ProductKernel):
    family = "depthwise"
    converts_inputs = True

    def applies(self) -> bool:
        by_lane = self.instruction.adds_vectors and self.instruction.parts_per_slice == 1
        if not (is_depthwise(self.node) and by_lane and self.is_exact()):
            return False
        run = longest_run(self.instruction, self._words[:, :, None, :, None], self.stored_range)
        return run == self._words[0, ..., 0, 0].size

    @property
    def input_format(self) -> InputFormat:
        return InputFormat(self.encoding, self.width, self.conv.window.padding)

    @cached_property
    def _words(self) -> Array:
        """The weights as [block, row, word, lane, input]. A word has its last tap first."""
        per_lane, (rows, columns) = self.instruction.inputs_per_lane, self.conv.window.size
        taps = self.by_block(self.conv.values[..., 0].transpose(1, 2, 0))
        words = np.zeros((rows, ceil_div(columns, per_lane), per_lane, taps.shape[2]), taps.dtype)
        for word, first in enumerate(range(0, columns, per_lane)):
            part = taps[:, first : first + per_lane]
            words[:, word, : part.shape[1]] = part[:, ::-1]
        return words.reshape(*words.shape[:3], self.blocks, self.width).transpose(3, 0, 1, 4, 2)

    @cached_property
    def inner_loop(self) -> InnerLoop:
        _, rows, words, *_ = self._words.shape
        slides = SLIDE_INSTRUCTIONS
        if self.instruction.inputs_per_lane == 1:
            slides = self.encoding.dtype != self.instruction.input_dtype
        fields = vars(self.loop_over(rows * words, rows * words))
        return SlidingLoop(
            **fields | {"most_blocks": 1, "spare_registers": self.isa.registers // 8 + 2},
            window=self.conv.window,
            words_per_row=words,
            slide_instructions=slides,
        )

    def pack(self) -> Weights:
        return Weights(np.ascontiguousarray(self._words, self.instruction.weight_dtype))

    def compute(self, tile: Tile) -> None:
        k, window = tile.k, self.conv.window
        initial = self.initial_sum(tile, tile.first_block)
        sums = Sums(k, self.instruction, tile.shape.pixels, [initial])
        with sums.run():
            if window.size[0] > MOST_UNROLLED_ROWS:
                for y in range(tile.shape.rows):
                    with k.loop(window.size[0]) as tap:
                        row = y * window.stride[0] + tap * window.dilation[0]
                        self._add_row(tile, sums, row, [(y, tap)])
            else:
                readers: dict[int, list[tuple[int, Expr]]] = {}
                for y, tap in np.ndindex(tile.shape.rows, window.size[0]):
                    row = y * window.stride[0] + tap * window.dilation[0]
                    readers.setdefault(row, []).append((y, tap))
                for row in sorted(readers):
                    self._add_row(tile, sums, row, readers[row])
        tile.finish_all(sums.values)

    def _add_row(self, tile: Tile, sums: Sums, row: Expr, readers: list[tuple[int, Expr]]) -> None:
        """Add an input row to each output row that reads it, as that one's row of the window."""
        k, window, instruction = tile.k, self.conv.window, self.instruction
        layout, per_lane = tile.source.layout, instruction.inputs_per_lane
        top = tile.top * window.stride[0] - window.padding[0][0]
        left = tile.left * window.stride[1] - window.padding[1][0]
        start = k.let(layout.offset(top + row, left) + tile.first_block * self.width)
        source = k.memory(tile.source, self.encoding.dtype).at(start)
        words = _Words(k, self, source, layout.pixel_stride)

        _, rows, count, *_ = self._words.shape
        size, weights = self.width * per_lane, k.memory(self.weights, instruction.weight_dtype)
        vectors = {
            (y, word): k.let(
                weights.load(((tile.first_block * rows + tap) * count + word) * size, size)
            )
            for y, tap in readers
            for word in range(count)
        }
        uses = []
        for x, word in np.ndindex(tile.shape.columns, count):
            taps = min(per_lane, window.size[1] - word * per_lane)
            last = x * window.stride[1] + (word * per_lane + taps - 1) * window.dilation[1]
            uses.append((last, -taps, x, word))
        for last, fewer_taps, x, word in sorted(uses):  # the fullest word at a column serves all
            inputs = words.ending_at(last, -fewer_taps)
            for y, _ in readers:
                (total,) = sums.cells[y * tile.shape.columns + x]
                total.value = instruction.multiply_add(total.value, inputs, vectors[y, word])


class _Words:
    """The words of one input row, each made once. Slots past its taps hold anything at all."""

    def __init__(self, k: Builder, kernel: Depthwise, row: Memory, pixel_stride: int) -> None:
        self._k, self._kernel, self._row, self._pixel_stride = k, kernel, row, pixel_stride
        self._made: dict[int, tuple[Expr, int]] = {}  # by last column: a word, and its taps

    def ending_at(self, column: int, taps: int) -> Expr:
        if self._made.get(column, (None, 0))[1] < taps:
            before = column - self._kernel.conv.window.dilation[1]
            old = self.ending_at(before, taps - 1) if taps > 1 else None
            word = self._slide(old, self._row.load(column * self._pixel_stride, self._kernel.width))
            held = 1 if old is None else self._made[before][1] + 1
            self._made[column] = self._k.let(word), held
        return self._made[column][0]

    def _slide(self, old: Expr | None, new: Expr) -> Expr:
        instruction = self._kernel.instruction
        dtype, per_lane = instruction.input_dtype, instruction.inputs_per_lane
        if per_lane == 1:
            return cast(new, dtype)
        bits = 8 * np.dtype(dtype).itemsize
        unsigned = reinterpret(new, "u" + self._kernel.encoding.dtype.removeprefix("u"))
        word = cast(unsigned, f"uint{bits * per_lane}")
        if old is not None:
            word |= reinterpret(old, f"uint{bits * per_lane}") << like(word, bits)
        return reinterpret(word, dtype)
