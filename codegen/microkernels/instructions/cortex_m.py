"""The integer multiplications of ARM's microcontrollers, whose sums are scalars."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qcompile.codegen.microkernels.instructions.base import Instruction, TileSums
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    intrinsic,
    join,
    like,
    reinterpret,
    splat,
    take,
)


class _ScalarSums(Instruction):
    """Each lane's sum is a variable of its own, so that it stays in an ordinary register."""

    input_dtype = weight_dtype = "int8"
    adds_vectors = may_unroll = False
    latency = 1

    def prepared(self, k: Builder, values: Expr) -> list[Expr]:
        """A slice of inputs, or one lane's weights, as the operands of `add_products`."""
        return [k.let(values)]

    def add_products(self, total: Expr, x: Expr, w: Expr) -> Expr:
        raise NotImplementedError

    @contextmanager
    def summing(self, k: Builder, sums: TileSums) -> Iterator[None]:
        totals = [total for pixel in sums for total in pixel]
        self._lanes = {
            total: [k.variable(take(total.value, n, 1)) for n in range(self.width)]
            for total in totals
        }
        yield
        for total in totals:
            total.value = join([lane.value for lane in self._lanes[total]])

    def add_slice(
        self, k: Builder, sums: TileSums, inputs: Sequence[Memory], weights: Sequence[Memory]
    ) -> None:
        depth = self.inputs_per_lane
        pixels = [self.prepared(k, pixel.load(0, depth)) for pixel in inputs]
        for number, block in enumerate(weights):
            for lane in range(self.width):
                operands = self.prepared(k, block.load(lane * depth, depth))
                for totals, pixel in zip(sums, pixels, strict=True):
                    total = self._lanes[totals[number]][lane]
                    for x, w in zip(pixel, operands, strict=True):
                        total.value = self.add_products(total.value, x, w)


class DualMultiply(_ScalarSums):
    """`sxtb16` widens every other byte of a word, and `smlad` adds the products of two shorts."""

    name = "smlad"
    inputs_per_lane = 4
    multiplies, others, pixel_others = 2, 2, 2

    def is_available(self) -> bool:
        return self.isa.has("dsp") and self.isa.is_scalar

    def prepared(self, k: Builder, values: Expr) -> list[Expr]:
        word = k.let(reinterpret(values, "uint32"))
        turned = word >> like(word, 8) | word << like(word, 24)
        return [k.let(intrinsic("arm.sxtb16", "int32", x)) for x in (word, turned)]

    def add_products(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return intrinsic("arm.smlad", "int32", x, w, total)


class HeliumDotProduct(_ScalarSums):
    """`vmlava` adds all sixteen products of two vectors to a scalar."""

    name = "vmlava"
    inputs_per_lane = 16
    multiplies, others = 4, 3  # a register of sums stands for four scalars, each with its weights
    spare_registers = 3  # leaves room for one pixel, since the sums take eight scalar registers

    def is_available(self) -> bool:
        return self.isa.has("mve")

    def add_products(self, total: Expr, x: Expr, w: Expr) -> Expr:
        no = splat(0, 1, "int32")  # neither unsigned, nor subtracting, nor exchanging
        return intrinsic("arm.mve.vmldava", "int32", no, no, no, total, x, w)
