"""The integer multiplications of x86."""

from qcompile.codegen.microkernels.instructions.base import Instruction, Ranges
from qcompile.codegen.tir import Expr, splat, wrapping_add

_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_PMADDUBSW = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}


class _Vnni(Instruction):
    """Multiplies, and adds to the sums, in one instruction."""

    def is_available(self) -> bool:
        return self.isa.has("avx512vnni") or self.isa.has("avxvnni")

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return self.call(f"x86.avx512.{self.name}.{self.isa.vector_bits}", "int32", total, x, w)


class ByteVnni(_Vnni):
    name = "vpdpbusd"
    input_dtype, weight_dtype, inputs_per_lane = "uint8", "int8", 4


class ShortVnni(_Vnni):
    name = "vpdpwssd"
    input_dtype, weight_dtype, inputs_per_lane = "int16", "int16", 2


class _PairedProducts(Instruction):
    """What x86 has without VNNI: products that are added in pairs."""

    latency = 1

    def is_available(self) -> bool:
        return self.isa.is_x86 and not ByteVnni(self.isa).is_available()

    def pairs_of_shorts(self, x: Expr, w: Expr) -> Expr:
        return self.call(f"x86.{_PMADDWD[self.isa.vector_bits]}", "int32", x, w)


class PairedShorts(_PairedProducts):
    """Exact for the whole range of bytes, which it takes as 16-bit values."""

    name = "pmaddwd"
    input_dtype, weight_dtype, inputs_per_lane = "int16", "int16", 2
    others, spare_registers = 1.0, 2

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return wrapping_add(total, self.pairs_of_shorts(x, w))


class PairedBytes(_PairedProducts):
    """It saturates at 16 bits, so it is used only where that cannot happen."""

    name = "pmaddubsw"
    input_dtype, weight_dtype, inputs_per_lane = "uint8", "int8", 4
    multiplies, others, spare_registers = 2, 1, 3

    def is_exact_for(self, ranges: Ranges) -> bool:
        return super().is_exact_for(ranges) and 2 * ranges.largest_product < 2**15

    def pairs_of_bytes(self, x: Expr, w: Expr) -> Expr:
        return self.call(f"x86.{_PMADDUBSW[self.isa.vector_bits]}", "int16", x, w)

    def widen(self, narrow: Expr) -> Expr:
        return self.pairs_of_shorts(narrow, splat(1, 2 * self.width, "int16"))

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return total + self.widen(self.pairs_of_bytes(x, w))


class NarrowPairedBytes(PairedBytes):
    """The sums stay in 16 bits while the real weights allow, which halves the multiplying."""

    name = "pmaddubsw16"
    narrow_dtype = "int16"
    multiplies, others, spare_registers = 1, 1, 2

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return total + self.pairs_of_bytes(x, w)
