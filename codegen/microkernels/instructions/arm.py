"""The multiplications of ARM.

A load that broadcasts also occupies a vector unit. Most of these instructions can instead take one
lane of a register as their input, so a whole slice of a pixel is loaded at once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from qcompile.codegen.microkernels.instructions.base import Instruction, Ranges, TileSums
from qcompile.codegen.microkernels.instructions.portable import FloatMultiplyAdd
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    by_register,
    cast,
    intrinsic,
    join,
    lanes_of,
    reinterpret,
    shuffle,
    splat,
    take,
    wrapping_add,
)
from qcompile.ir import Array


def byte_products(isa: InstructionSet, a: Expr, b: Expr) -> Expr:
    """The int16 products of int8 lanes. LLVM joins it with an addition to make `smlal`."""
    name = "aarch64.neon.smull" if isa.is_aarch64 else "arm.neon.vmulls"
    return by_register(lanes_of(a) // 8, partial(intrinsic, name, "int16x8"), a, b)


class _ByLane(Instruction):
    """Loads each pixel's slice whole, and multiplies by one part of it after another."""

    pixel_others = 0

    def add_slice(
        self, k: Builder, sums: TileSums, inputs: Sequence[Memory], weights: Sequence[Memory]
    ) -> None:
        slices = [k.let(pixel.load(0, self.slice_depth)) for pixel in inputs]
        for part in range(self.parts_per_slice):
            vectors = [self.load_weights(k, block, part) for block in weights]
            for totals, pixel in zip(sums, slices, strict=True):
                x = self.part_in_every_lane(k, pixel, part)
                for total, w in zip(totals, vectors, strict=True):
                    total.value = self.multiply_add(total.value, x, w)

    def part_in_every_lane(self, k: Builder, inputs: Expr, part: int) -> Expr:
        if self.inputs_per_lane > 1:
            bits = 8 * np.dtype(self.input_dtype).itemsize * self.inputs_per_lane
            inputs = k.let(reinterpret(inputs, f"int{bits}"))
        # TVM refuses a shuffle that gives more lanes than it is given.
        spread = k.let(shuffle([inputs] * self.width, [part] * self.width))
        return reinterpret(spread, self.input_dtype) if self.inputs_per_lane > 1 else spread


class FloatsByLane(_ByLane, FloatMultiplyAdd):
    name = "fmla-lanes"
    parts_per_slice = 2

    def is_available(self) -> bool:
        return self.isa.is_aarch64


class DotProduct(Instruction):
    """Four products of bytes to a lane."""

    name = "sdot"
    input_dtype, weight_dtype, inputs_per_lane = "int8", "int8", 4
    latency = 2

    def is_available(self) -> bool:
        return self.isa.has("dotprod")

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return self.call("aarch64.neon.sdot", "int32", total, w, x)  # only the last may be a lane


class DotProductByLane(_ByLane, DotProduct):
    name = "sdot-lanes"
    parts_per_slice = 2


class _Widening(Instruction):
    """Multiplies into lanes of twice the size. Every core has just one unit for that."""

    latency = 1

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa)
        self.multiplies = isa.core.multipliers

    def is_available(self) -> bool:
        return self.isa.has("neon")


class Shorts(_Widening):
    """Half as fast as bytes, but with room for the growth of Winograd's inputs and weights."""

    name = "smlal"
    input_dtype = weight_dtype = "int16"

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return wrapping_add(total, cast(x, "int32") * cast(w, "int32"))


class ShortsByLane(_ByLane, Shorts):
    name = "smlal-lanes"
    parts_per_slice = 4

    def is_available(self) -> bool:
        return super().is_available() and not self.isa.has("dotprod")


class _Bytes(_Widening, _ByLane):
    """Each lane has two inputs. Their products lie side by side in 16 bits, until `widen`."""

    input_dtype, weight_dtype, inputs_per_lane = "int8", "int8", 2
    parts_per_slice = 2
    pixel_others = 1  # bytes cannot be multiplied by a lane
    spare_registers = pixel_registers = 2

    def is_available(self) -> bool:
        return super().is_available() and not self.isa.has("dotprod")

    def is_exact_for(self, ranges: Ranges) -> bool:
        return super().is_exact_for(ranges) and 2 * ranges.largest_product < 2**15

    def widen(self, narrow: Expr) -> Expr:
        name = "aarch64.neon.saddlp" if self.isa.is_aarch64 else "arm.neon.vpaddls"
        return self.call(name, "int32", narrow)


class PairedBytes(_Bytes):
    """`smull`, `smlal`, `sadalp`: two products add up in 16 bits, and are then widened."""

    name = "smull-pairs"
    others = 0.5

    def add_slice(
        self, k: Builder, sums: TileSums, inputs: Sequence[Memory], weights: Sequence[Memory]
    ) -> None:
        slices = [k.let(pixel.load(0, self.slice_depth)) for pixel in inputs]
        spread = [[self.part_in_every_lane(k, pixel, part) for part in (0, 1)] for pixel in slices]
        for number, block in enumerate(weights):
            vectors = [self.load_weights(k, block, part) for part in (0, 1)]
            for totals, parts in zip(sums, spread, strict=True):
                first, second = (
                    byte_products(self.isa, *xw) for xw in zip(parts, vectors, strict=True)
                )
                total = totals[number]
                total.value = wrapping_add(total.value, self.widen(k.let(first + second)))


class NarrowBytes(_Bytes):
    """The sums stay in 16 bits for as long as the real weights allow, which leaves only `smlal`."""

    name = "smlal-bytes"
    narrow_dtype = "int16"

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return total + byte_products(self.isa, x, w)


class MatrixMultiply(Instruction):
    """`usmmla`: eight inputs of each of two pixels, by the weights of two outputs.

    Its register of sums holds two outputs of the first pixel and then the same of the second, so
    while they are being summed, two pixels' lanes are interleaved in pairs.
    """

    name = "usmmla"
    input_dtype, weight_dtype, inputs_per_lane = "uint8", "int8", 8
    pixels_together, adds_vectors = 2, False
    latency, pixel_others = 2, 0.5

    def is_available(self) -> bool:
        return self.isa.has("i8mm")

    @contextmanager
    def summing(self, k: Builder, sums: TileSums) -> Iterator[None]:
        order = np.arange(2 * self.width).reshape(2, -1, 2).swapaxes(0, 1).ravel()
        self._reorder(k, sums, order)
        yield
        self._reorder(k, sums, np.argsort(order))

    def _reorder(self, k: Builder, sums: TileSums, order: Array) -> None:
        for firsts, seconds in zip(sums[::2], sums[1::2], strict=False):
            for a, b in zip(firsts, seconds, strict=True):
                both = k.let(shuffle([a.value, b.value], order))
                a.value, b.value = take(both, 0, self.width), take(both, self.width, self.width)

    def add_slice(
        self, k: Builder, sums: TileSums, inputs: Sequence[Memory], weights: Sequence[Memory]
    ) -> None:
        slices = [k.let(pixel.load(0, self.slice_depth)) for pixel in inputs]
        pairs = [k.let(join(pair)) for pair in zip(slices[::2], slices[1::2], strict=False)]
        for number, block in enumerate(weights):
            vector = self.load_weights(k, block, 0)
            for pixel, totals in enumerate(sums[: 2 * len(pairs)]):
                w = take(vector, pixel % 2 * 32, 32)
                totals[number].value = self._add(totals[number].value, pairs[pixel // 2], w)
            if len(slices) % 2:
                total = sums[-1][number]
                total.value = self._add_lone_pixel(k, total.value, slices[-1], vector)

    def _add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return self.call("aarch64.neon.usmmla", "int32", total, join([x] * self.registers), w)

    def _add_lone_pixel(self, k: Builder, total: Expr, x: Expr, w: Expr) -> Expr:
        """It stands first beside zeros, and then second, which fills its lanes in their order."""
        zeros = splat(0, self.slice_depth, self.input_dtype)
        by_place = np.arange(64).reshape(self.registers, 2, -1)
        for place, pair in enumerate(([x, zeros], [zeros, x])):
            total = k.let(
                self._add(total, k.let(join(pair)), shuffle([w], by_place[:, place].ravel()))
            )
        return total
