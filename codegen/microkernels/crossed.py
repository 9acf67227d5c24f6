"""A dense layer in half the multiplications, by Winograd's inner product of 1968:

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The weights' products are known in advance, and all filters share a pixel's. Without VNNI this
takes as many instructions as the plain sum, but x86 has more units that add than that multiply.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Microkernel, Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.direct import Direct
from qcompile.codegen.microkernels.instructions import Ranges
from qcompile.codegen.microkernels.instructions.base import TileSums
from qcompile.codegen.microkernels.instructions.x86 import PairedShorts
from qcompile.codegen.microkernels.sums import Sums
from qcompile.codegen.storage.operands import Buffer
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    intrinsic,
    like,
    ramp,
    reinterpret,
    select,
    shuffle,
    splat,
    wrapping_add,
)
from qcompile.ir import F32, Array, Node, Window, ops

STAGE_INSTRUCTIONS = 3, 12  # for each vector of a pixel's inputs, and for each pixel


class _CrossedShorts(PairedShorts):
    """A slice is two pairs of inputs, and each is added to the other's weights."""

    parts_per_slice = 2
    # Cores with two multipliers gain nothing and those with one up to a third; this lies between.
    multiplies, others = 0.5, 1.1

    def is_exact_for(self, ranges: Ranges) -> bool:
        return max(map(abs, ranges.inputs)) + max(map(abs, ranges.weights)) < 2**15

    def add_slice(
        self, k: Builder, sums: TileSums, inputs: Sequence[Memory], weights: Sequence[Memory]
    ) -> None:
        pairs = [[self.load_weights(k, block, part) for part in (0, 1)] for block in weights]
        for totals, pixel in zip(sums, inputs, strict=True):
            x0, x1 = (k.let(self.broadcast(pixel.load(2 * part, 2))) for part in (0, 1))
            for total, (w0, w1) in zip(totals, pairs, strict=True):
                total.value = self.multiply_add(total.value, x0 + w1, x1 + w0)


class _InputProducts:
    """For each pixel, minus the sum of its `x0 x1`."""

    dtype, growth = "int32", 1.0

    def __init__(self, node: Node, instruction: _CrossedShorts) -> None:
        self.instruction, (_, self.width, self.channels) = instruction, node.input.type.shape

    def row_size(self, source: Buffer) -> int:
        return self.width

    def rows_needed(self, first: Array, last: Array) -> tuple[Array, Array]:
        return first, last + 1

    def make_row(self, k: Builder, source: Buffer, row: Expr, into: Memory) -> None:
        lanes = self.instruction.width
        whole, spare = divmod(self.channels, 2 * lanes)
        with k.loop(k.hidden(self.width)) as x:
            pixel = k.memory(source, "int16").at(k.let(source.layout.offset(row, x)))

            def products(first: Expr) -> Expr:
                """Each is in two neighbouring lanes."""
                inputs = k.let(pixel.load(first, 2 * lanes))
                swapped = shuffle([reinterpret(inputs, "int32")], np.arange(lanes) ^ 1)
                return self.instruction.pairs_of_shorts(inputs, reinterpret(swapped, "int16"))

            total = k.variable(splat(0, lanes, "int32"))
            with k.loop(whole) as part:
                total.value = wrapping_add(total.value, products(2 * lanes * part))
            if spare:  # the last vector overlaps the one before
                last = k.let(products(self.channels - 2 * lanes))
                fresh = select(ramp(0, lanes) >= lanes - spare // 2, last, like(last, 0))
                total.value = wrapping_add(total.value, fresh)
            once = shuffle([total.value], range(0, lanes, 2))
            into.store(x, ~intrinsic("vector.reduce.add", "int32", once) + 1)


class Crossed(Direct):
    family = "crossed"
    instruction: _CrossedShorts

    def __init__(self, node: Node, instruction: _CrossedShorts) -> None:
        super().__init__(node, instruction)
        self.input_stage = _InputProducts(node, instruction)

    @classmethod
    def variants(cls, node: Node, isa: InstructionSet) -> Iterable[Microkernel]:
        instruction = _CrossedShorts(isa)
        is_integer = isinstance(node.op, ops.Conv) and node.type.element != F32
        # With 512 bits every unit can multiply, and with 128 a block takes too many registers.
        pays = instruction.is_available() and isa.vector_bits == 256
        return [cls(node, instruction)] if is_integer and pays else []

    def applies(self) -> bool:
        is_dense = self.conv.window == Window() and self.conv.groups == 1
        fits = self.conv.fan_in >= 2 * self.width and not self.has_gaps
        return is_dense and fits and super().applies()

    @cached_property
    def inner_loop(self) -> InnerLoop:
        per_vector, per_pixel = STAGE_INSTRUCTIONS
        instructions = per_vector * self.conv.fan_in / (2 * self.isa.lanes) + per_pixel
        return replace(
            self.loop_over(self.filters.slices),
            weight_registers=2,
            spare_registers=4,
            input_loads=3,
            stage_cycles=self.isa.core.cycles(others=instructions * self.node.type.pixels),
        )

    @cached_property
    def _weight_products(self) -> Array:
        """For each filter, minus the sum of its `w0 w1`."""
        pairs = self.conv.values.astype(np.int64).reshape(self.node.type.channels, -1, 2, 2)
        return self.by_block(-pairs.prod(2).sum((1, 2))).astype(np.int32)

    def initial_sum(self, tile: Tile, block: Expr) -> Expr:
        return tile.k.let(tile.k.table(self._weight_products).load(block * self.width, self.width))

    def start_sums(self, tile: Tile) -> Sums:
        sums = super().start_sums(tile)
        for (y, x), totals in zip(tile.pixels, sums.cells, strict=True):
            products = tile.k.let(splat(tile.staged_row(y).load(x), self.width))
            for total in totals:
                total.value = wrapping_add(total.value, products)
        return sums
