"""Counts differing bits on NEON, whose `cnt` works on byte lanes."""

from dataclasses import replace
from functools import cached_property

from qcompile.codegen.microkernels.base import Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.filters import share_of_rows_inside
from qcompile.codegen.microkernels.popcounts import Cells, PopcountKernel, Reader
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import Expr, by_register, intrinsic, like, popcount, reinterpret, splat

MOST_ADDITIONS = 255 // 8  # of counts to a byte, before it could overflow


def sums_of_bytes(isa: InstructionSet, counts: Expr) -> Expr:
    """Each uint32 lane is the sum of the four bytes in its place."""
    add_pairs = "aarch64.neon.uaddlp" if isa.is_aarch64 else "arm.neon.vpaddlu"

    def widen(register: Expr) -> Expr:
        if isa.has("dotprod"):
            zeros = splat(0, isa.lanes, "uint32")
            return intrinsic("aarch64.neon.udot", "uint32x4", zeros, register, like(register, 1))
        return intrinsic(add_pairs, "uint32x4", intrinsic(add_pairs, "uint16x8", register))

    return by_register(isa.block_width // isa.lanes, widen, counts)


class BytePopcount(PopcountKernel):
    """`eor`, `cnt` and `add`, a word at a time."""

    family = "popcount-bytes"
    register_dtype = "uint8"

    def applies(self) -> bool:
        return self.isa.has("neon") and super().applies()

    @cached_property
    def inner_loop(self) -> InnerLoop:
        return replace(
            self.loop_of(3.1),
            pixel_others=1,
            spare_registers=self.isa.registers // 4 - 1,
            visited_rows=share_of_rows_inside(self.node),
        )

    def count(self, tile: Tile, read: Reader) -> Cells:
        totals = self.zeros(tile, "uint32", self.width)
        with self.chunks(tile, read, MOST_ADDITIONS) as run:
            narrow = self.zeros(tile, "uint8", 4 * self.width)
            with tile.k.loop(*run) as position:
                for cell, difference in self.differences(tile, read, position):
                    narrow[cell].value += popcount(reinterpret(difference, "uint8"))
            for cell, total in totals.items():
                total.value += sums_of_bytes(self.isa, narrow[cell].value)
        return {cell: total.value for cell, total in totals.items()}
