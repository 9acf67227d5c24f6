"""Multiplications that every target has."""

from qcompile.codegen.microkernels.instructions.base import Instruction, Ranges
from qcompile.codegen.tir import Expr, cast, multiply_add, wrapping_add

LARGEST_SHORT = 2**15 - 1


class FloatMultiplyAdd(Instruction):
    """Fused, where the CPU can."""

    name = "fma"
    input_dtype = weight_dtype = "float32"

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return multiply_add(x, w, total)


class WordMultiply(Instruction):
    """The last resort, for inputs that are wider than 16 bits."""

    name = "mul32"
    input_dtype, weight_dtype = "int32", "int16"
    others, spare_registers = 2, 2

    def is_exact_for(self, ranges: Ranges) -> bool:
        return max(map(abs, ranges.inputs)) > LARGEST_SHORT and super().is_exact_for(ranges)

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return wrapping_add(total, x * cast(w, "int32"))


class _Widening(Instruction):
    """One product to a lane, for the cores that have nothing better for every layer."""

    latency, spare_registers = 1, 2

    def is_available(self) -> bool:
        return not (self.isa.is_x86 or self.isa.has("neon") or self.isa.has("simd128"))

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return wrapping_add(total, cast(x, "int32") * cast(w, "int32"))


class WideningBytes(_Widening):
    name = "mla8"
    input_dtype = weight_dtype = "int8"


class WideningShorts(_Widening):
    name = "mla16"
    input_dtype = weight_dtype = "int16"
