"""Inner loops that multiply numbers: floats, bytes and 16-bit integers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np

from qcompile.codegen.layout import Encoding
from qcompile.codegen.microkernels.base import Microkernel, Tile
from qcompile.codegen.operands import WeightForm, Weights
from qcompile.codegen.tir import (
    Expr,
    cast,
    intrinsic,
    multiply_add,
    narrowest,
    piecewise,
    reinterpret,
    splat,
    vector_type,
)
from qcompile.ir import F32, Int


class Dot(Microkernel):
    """`sum += input . weights`, for every tap and step."""

    @property
    def register_types(self) -> tuple[tuple[str, int], ...]:
        lanes, total = self.width * self.unit, "int32" if self.input_range else "float32"
        return (self.encoding.dtype, lanes), (self.form, lanes), (total, self.width)

    @property
    def skips_padded_rows(self) -> bool:
        return self.encoding.zero == 0

    @property
    def input_range(self) -> Int | None:
        element = self.node.input.type.element
        return element if isinstance(element, Int) else None

    @property
    def inputs_fit_bytes(self) -> bool:
        return self.input_range is not None and self.input_span <= 255

    @property
    def fits_bytes(self) -> bool:
        return self.inputs_fit_bytes and narrowest(self.conv.codebook.levels).itemsize == 1

    @property
    def fits_shorts(self) -> bool:
        return self.input_range is not None and self.encoding.dtype == "int16"

    @property
    def input_span(self) -> int:
        assert self.input_range
        return max(self.input_range.hi, 0) - min(self.input_range.lo, 0)

    @property
    def largest_weight(self) -> int:
        return int(np.abs(self.conv.codebook.levels).max())

    def bytes_from(self, dtype: str) -> Encoding:
        """Bytes whose least value stands for the input's least."""
        assert self.input_range
        info = np.iinfo(dtype)
        as_it_is = info.min <= self.input_range.lo and self.input_range.hi <= info.max
        return Encoding(dtype, 0 if as_it_is else info.min - min(self.input_range.lo, 0))

    def load_input(self, tile: Tile, corner: Expr, offset: Expr, block: Expr) -> Expr:
        """One unit of one pixel in every lane."""
        dtype = self.encoding.dtype
        unit = tile.k.memory(tile.source, dtype).load(corner + offset, self.unit)
        if self.unit == 1:
            return splat(unit, self.width)
        return reinterpret(splat(reinterpret(unit, "int32"), self.width), dtype)

    def initial(self, tile: Tile, block: Expr) -> Expr:
        """Zero, less what the input's offset adds to the sum."""
        if not (zero := self.encoding.zero):
            return splat(0, self.width, "int32" if self.input_range else "float32")
        excess = narrowest(self.by_channel(-zero * np.add(*self.conv.codebook.signed_sums)))
        return cast(tile.k.table(excess).load(block * self.width, self.width), "int32")

    def accumulate(self, tile: Tile) -> dict[tuple[int, int], Expr]:
        k, layout = tile.k, tile.source.layout
        weights, size = k.memory(self.weights, self.form), self.width * self.unit
        initial = [k.let(self.initial(tile, block)) for block in tile.blocks]
        sums = {(p, b): k.variable(initial[b]) for p, b in tile.cells()}
        start = self.first_step(tile)
        with self.each_step(tile) as (position, row, column, step):
            offset = k.let(self.tap_offset(layout, row, column) + (step + start) * self.unit)
            stride = self.weights.taps * self.steps * size
            w = [k.let(weights.load(b * stride + position * size, size)) for b in tile.blocks]
            for p, b in tile.cells():
                x = self.load_input(tile, tile.corners[p], offset, tile.blocks[b])
                sums[p, b].value = self.multiply_add(sums[p, b].value, k.let(x), w[b])
        return {cell: total.value for cell, total in sums.items()}

    @contextmanager
    def each_step(self, tile: Tile) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Loops over the window; yields a step's number, row, column and place in a pixel."""
        k, columns = tile.k, self.columns
        with (
            k.loop(tile.rows[1], tile.rows[0]) as row,
            k.loop(columns) as column,
            k.loop(self.steps) as step,
        ):
            position = k.let((row * columns + column) * self.steps + step)
            self.prefetch(tile, position)
            yield position, row, column, step

    def by_register(self, name: str, dtype: str, *vectors: Expr) -> Expr:
        lanes = self.target.vector_bits // (8 * np.dtype(dtype).itemsize)
        return piecewise(self.pieces, partial(intrinsic, name, vector_type(dtype, lanes)), *vectors)

    def add_pairs(self, a: Expr, b: Expr) -> Expr:
        """x86's `pmaddwd`: products of 16-bit lanes, added in pairs."""
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
        return self.by_register(f"x86.{name[self.target.vector_bits]}", "int32", a, b)


class FloatDot(Dot):
    """Fused multiply-adds. Quantized weights are decoded when the model is loaded."""

    form, unit, instructions = "float32", 1, 1

    def applies(self) -> bool:
        return self.node.type.element == F32

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return multiply_add(x, w, total)


class Depthwise(Dot):
    """One input channel to each output, so lanes read their own inputs instead of a broadcast."""

    unit, instructions = 1, 2

    def applies(self) -> bool:
        channels = self.node.type.channels
        is_depthwise = 1 < self.conv.groups == channels == self.node.input.type.channels
        return is_depthwise and (self.node.type.element == F32 or self.input_range is not None)

    @property
    def form(self) -> WeightForm:
        return "int32" if self.input_range else "float32"

    @property
    def encoding(self) -> Encoding:
        return self.bytes_from("uint8") if self.inputs_fit_bytes else super().encoding

    @property
    def reach(self) -> int:
        return self.width

    @property
    def steps(self) -> int:
        return 1

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.conv.weight, self.table, self.form, self.width, unit=1, steps=1)

    def first_step(self, tile: Tile) -> Expr:
        return 0

    def load_input(self, tile: Tile, corner: Expr, offset: Expr, block: Expr) -> Expr:
        source = tile.k.memory(tile.source, self.encoding.dtype)
        return cast(source.load(corner + offset + block * self.width, self.width), self.form)

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return total + x * w if self.input_range else multiply_add(x, w, total)


class ByteDot(Dot):
    """Four byte products to a lane in one instruction: x86 VNNI and ARM's dot product."""

    form, unit, instructions = "int8", 4, 1

    def applies(self) -> bool:
        return any(map(self.target.has, ("avx512vnni", "avxvnni", "dotprod"))) and self.fits_bytes

    @property
    def encoding(self) -> Encoding:
        return self.bytes_from("uint8" if self.target.is_x86 else "int8")

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        x86 = f"x86.avx512.vpdpbusd.{self.target.vector_bits}"
        name = x86 if self.target.is_x86 else "aarch64.neon.sdot"
        return self.by_register(name, "int32", total, x, w)


class PairedByteDot(Dot):
    """x86's `pmaddubsw`. It saturates at 16 bits, so it is used only where that cannot happen."""

    form, unit, instructions = "int8", 4, 3
    spare_registers, latency = 3, 1

    def applies(self) -> bool:
        in_range = self.target.is_x86 and self.fits_bytes
        return in_range and 2 * self.input_span * self.largest_weight < 2**15

    @property
    def encoding(self) -> Encoding:
        return self.bytes_from("uint8")

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        name = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}
        pairs = self.by_register(f"x86.{name[self.target.vector_bits]}", "int16", x, w)
        return total + self.add_pairs(pairs, splat(1, 2 * self.width, "int16"))


class PairedShortDot(Dot):
    """x86's `pmaddwd` on 16-bit values, which is exact for the whole range of bytes."""

    form, unit, instructions = "int16", 2, 2
    spare_registers, latency = 2, 1

    def applies(self) -> bool:
        return self.target.is_x86 and self.fits_shorts

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return total + self.add_pairs(x, w)


class WideningDot(Dot):
    """NEON's `smlal`; and, on any target, the last resort for inputs wider than 16 bits."""

    form, unit = "int16", 1

    def applies(self) -> bool:
        return self.input_range is not None

    @property
    def instructions(self) -> float:
        return 1 if self.fits_shorts and not self.target.is_x86 else 3

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return total + cast(x, "int32") * cast(w, "int32")
