"""The integer multiplications of ARM."""

from qcompile.codegen.microkernels.instructions.base import Instruction
from qcompile.codegen.tir import Expr, cast, wrapping_add


class DotProduct(Instruction):
    name = "sdot"
    input_dtype, weight_dtype, inputs_per_lane = "int8", "int8", 4

    def is_available(self) -> bool:
        return self.isa.has("dotprod")

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return self.call("aarch64.neon.sdot", "int32", total, x, w)


class WideningMultiply(Instruction):
    name = "smlal"
    input_dtype = weight_dtype = "int16"

    def is_available(self) -> bool:
        return self.isa.has("neon")

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return wrapping_add(total, cast(x, "int32") * cast(w, "int32"))
