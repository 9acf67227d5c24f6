"""The integer multiplication of WebAssembly."""

from qcompile.codegen.microkernels.instructions.base import Instruction
from qcompile.codegen.tir import Expr, wrapping_add


class ShortDotProduct(Instruction):
    name = "dot16"
    input_dtype, weight_dtype, inputs_per_lane = "int16", "int16", 2
    others, latency, pixel_others = 1, 1, 0
    spare_registers, pixel_registers = 2, 0

    def is_available(self) -> bool:
        return self.isa.has("simd128")

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return wrapping_add(total, self.call("wasm.dot", "int32", x, w))
