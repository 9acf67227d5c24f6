"""A float layer with one pixel and few outputs, such as a classifier of ten classes.

Padded to whole blocks, much of its weights would be zeros. So here the lanes hold inputs instead,
and each output's lanes are added up at the end.
"""

from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Microkernel, Tile
from qcompile.codegen.microkernels.cost import EPILOGUE_INSTRUCTIONS, InnerLoop
from qcompile.codegen.storage.operands import Weights
from qcompile.codegen.tir import Expr, lanes_of, minimum, multiply_add, splat, take, tile_start
from qcompile.common.integers import ceil_div
from qcompile.ir import F32, Codebook

LEAST_PADDING = 1 / 8  # of the outputs; with less, the plain kernel wastes little
LATENCY = 4  # of a multiply-add, which as many registers of sums hide


class Dot(Microkernel):
    family = "dot"

    def applies(self) -> bool:
        output = self.node.type
        is_float = self.node.input.type.element == F32 and not isinstance(
            self.conv.weight, Codebook
        )
        is_dense = output.pixels == self.conv.groups == 1 and self._inputs >= self.width
        padding = -output.channels % self.width
        return is_float and is_dense and padding >= LEAST_PADDING * output.channels

    @property
    def _inputs(self) -> int:
        return self.node.input.type.channels

    @property
    def _slices(self) -> int:
        """At one tap. The last overlaps its neighbour, where its weights are zero."""
        return ceil_div(self._inputs, self.width)

    @property
    def _sums(self) -> int:
        most = ceil_div(LATENCY, self.isa.block_registers)
        return max(count for count in range(1, most + 1) if self._slices % count == 0)

    @cached_property
    def inner_loop(self) -> InnerLoop:
        outputs = ceil_div(self.node.type.channels, self.blocks)
        slices = outputs * self.conv.window.taps * self._slices
        return InnerLoop(
            slices,
            block_bytes=slices * self.width * 4,
            latency=ceil_div(LATENCY, self._sums),
            finish_instructions=EPILOGUE_INSTRUCTIONS + outputs * (self.width + self._sums),
            registers_per_block=self.isa.block_registers,
            most_blocks=1,
        )

    def pack(self) -> Weights:
        """[output, row, column, input]"""
        overlap, last = -self._inputs % self.width, (self._slices - 1) * self.width
        return Weights(np.insert(self.conv.values, [last] * overlap, 0, axis=3))

    def compute(self, tile: Tile) -> None:
        k, first = tile.k, tile.first_block * self.width
        results = k.on_stack(self.width, "float32")
        results.store(0, splat(0, self.width, "float32"))
        with k.loop(k.hidden(minimum(self.width, self.node.type.channels - first))) as lane:
            results.store(lane, self._output(tile, first + lane))
        tile.finish_all([[k.let(results.load(0, self.width))]])

    def _output(self, tile: Tile, output: Expr) -> Expr:
        k, window, width = tile.k, self.conv.window, self.width
        sums = [k.variable(splat(0, width, "float32")) for _ in range(self._sums)]
        with k.loop(window.size[0]) as row, k.loop(window.size[1]) as column:
            y = row * window.dilation[0] - window.padding[0][0]
            x = column * window.dilation[1] - window.padding[1][0]
            pixel = k.memory(tile.source, "float32").at(tile.source.layout.offset(y, x))
            tap = (output * window.size[0] + row) * window.size[1] + column
            weights = k.memory(self.weights, "float32").at(tap * self._slices * width)
            with k.loop(k.hidden(self._slices // len(sums))) as turn:
                for number, total in enumerate(sums):
                    part = turn * len(sums) + number
                    inputs = pixel.load(tile_start(part, width, self._inputs), width)
                    weight = weights.load(part * width, width)
                    total.value = multiply_add(inputs, weight, total.value)
        result = k.let(sum((total.value for total in sums[1:]), sums[0].value))
        while half := lanes_of(result) // 2:
            result = k.let(take(result, 0, half) + take(result, half, half))
        return result
