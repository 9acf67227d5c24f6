"""The integer multiplications of ARM's microcontrollers, whose sums are scalars."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qcompile.codegen.microkernels.filters import FilterBlocks
from qcompile.codegen.microkernels.instructions.base import Instruction, TileSums
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    dtype_of,
    intrinsic,
    join,
    like,
    reinterpret,
    splat,
    take,
)
from qcompile.ir import Array


class _ScalarSums(Instruction):
    """Each lane's sum stays in an ordinary register.

    There are too few of those for a whole block, so the window is read once for each pair of lanes.
    """

    input_dtype = weight_dtype = "int8"
    adds_vectors = may_unroll = False
    latency, passes, spare_registers = 1, 4, 3

    def prepared(self, k: Builder, values: Expr) -> list[Expr]:
        """A slice of inputs, or one lane's weights, as the operands of `add_products`."""
        return [k.let(values)]

    def add_products(self, total: Expr, x: Expr, w: Expr) -> Expr:
        raise NotImplementedError

    @contextmanager
    def summing(self, k: Builder, sums: TileSums) -> Iterator[None]:
        stored = {total: k.on_stack(self.width, "int32") for pixel in sums for total in pixel}
        for total, array in stored.items():
            array.store(0, total.value)
        count = self.width // self.passes
        # LLVM unrolls a loop that has no vector in it, and then runs out of registers. Where the
        # core has no vectors, one that holds the sums costs nothing.
        self._together = count if self.isa.is_scalar else 1
        with k.loop(k.hidden(self.passes)) as number:
            self._firsts = [k.let(number * count) + n for n in range(0, count, self._together)]
            self._cells = {
                total: [k.variable(array.load(first, self._together)) for first in self._firsts]
                for total, array in stored.items()
            }
            yield
            for total, array in stored.items():
                for first, cell in zip(self._firsts, self._cells[total], strict=True):
                    array.store(first, cell.value)
        for total, array in stored.items():
            total.value = array.load(0, self.width)

    def add_slice(
        self, k: Builder, sums: TileSums, inputs: Sequence[Memory], weights: Sequence[Memory]
    ) -> None:
        depth = self.inputs_per_lane
        pixels = [self.prepared(k, pixel.load(0, depth)) for pixel in inputs]
        for number, block in enumerate(weights):
            for n, first in enumerate(self._firsts):
                cells = [self._cells[totals[number]][n] for totals in sums]
                parts = [[take(c.value, i, 1) for i in range(self._together)] for c in cells]
                for lane in range(self._together):
                    operands = self.prepared(k, block.load((first + lane) * depth, depth))
                    for half, w in enumerate(operands):
                        for totals, pixel in zip(parts, pixels, strict=True):
                            totals[lane] = k.let(self.add_products(totals[lane], pixel[half], w))
                for cell, totals in zip(cells, parts, strict=True):
                    cell.value = join(totals)


class DualMultiply(_ScalarSums):
    """`sxtb16` widens every other byte of a word, and `smlad` adds the products of two shorts."""

    name = "smlad"
    inputs_per_lane = 4
    multiplies, weight_others, pixel_others, pixel_registers = 2, 2, 8, 2

    def is_available(self) -> bool:
        return self.isa.has("dsp") and self.isa.is_scalar

    def prepared(self, k: Builder, values: Expr) -> list[Expr]:
        word = k.let(reinterpret(values, "uint32"))
        turned = word >> like(word, 8) | word << like(word, 24)
        return [k.let(intrinsic("arm.sxtb16", "int32", x)) for x in (word, turned)]

    def add_products(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return intrinsic("arm.smlad", "int32", x, w, total)


class DualMultiplyOfShorts(DualMultiply):
    """Inputs that are stored as shorts take twice the memory, and need no widening."""

    name = "smlad16"
    input_dtype = "int16"
    pixel_others = 4

    def arrange(self, filters: FilterBlocks, values: Array, zero: int = 0) -> Array:
        """Widening takes every other weight, and must give neighbours."""
        return super().arrange(filters, values, zero).take((0, 2, 1, 3), -1)

    def prepared(self, k: Builder, values: Expr) -> list[Expr]:
        if dtype_of(values) == "int8":
            return super().prepared(k, values)
        return [k.let(reinterpret(take(values, n, 2), "int32")) for n in (0, 2)]


class HeliumDotProduct(_ScalarSums):
    """`vmlava` adds all sixteen products of two vectors to a scalar."""

    name = "vmlava"
    inputs_per_lane = 16
    multiplies, others = 4, 3  # a register of sums stands for four scalars, each with its weights

    def is_available(self) -> bool:
        return self.isa.has("mve")

    def add_products(self, total: Expr, x: Expr, w: Expr) -> Expr:
        no = splat(0, 1, "int32")  # neither unsigned, nor subtracting, nor exchanging
        return intrinsic("arm.mve.vmldava", "int32", no, no, no, total, x, w)
