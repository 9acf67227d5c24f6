"""Counts differing bits in byte lanes, as NEON, Helium and WebAssembly can."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.filters import share_of_rows_inside
from qcompile.codegen.microkernels.popcounts import Cells, PopcountKernel, Reader
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import (
    Builder,
    Expr,
    by_register,
    intrinsic,
    like,
    popcount,
    reinterpret,
    splat,
)

MOST_ADDITIONS = 255 // 8  # of counts to a byte, before it could overflow
_ADD_PAIRS = {
    "aarch64": "aarch64.neon.uaddlp",
    "arm": "arm.neon.vpaddlu",
    "wasm32": "wasm.extadd.pairwise.unsigned",
}


def sums_of_bytes(isa: InstructionSet, counts: Expr) -> Expr:
    """Each uint32 lane is the sum of the four bytes in its place."""
    if isa.has("mve"):
        for dtype, half in (("uint16", 8), ("uint32", 16)):
            counts = reinterpret(counts, dtype)
            counts = (counts & like(counts, 2**half - 1)) + (counts >> like(counts, half))
        return counts
    add_pairs = _ADD_PAIRS[isa.architecture.name]

    def widen(register: Expr) -> Expr:
        if isa.has("dotprod"):
            zeros = splat(0, isa.lanes, "uint32")
            return intrinsic("aarch64.neon.udot", "uint32x4", zeros, register, like(register, 1))
        return intrinsic(add_pairs, "uint32x4", intrinsic(add_pairs, "uint16x8", register))

    return by_register(isa.block_registers, widen, counts)


class BytePopcount(PopcountKernel):
    """`eor`, `cnt` and `add`, a word at a time."""

    family = "popcount-bytes"
    register_dtype = "uint8"

    def applies(self) -> bool:
        return any(map(self.isa.has, ("neon", "mve", "simd128"))) and super().applies()

    @cached_property
    def inner_loop(self) -> InnerLoop:
        return replace(
            # On x86, an engine counts WebAssembly's bytes by two lookups of nibbles.
            self.loop_of(8 if self.isa.has("simd128") else 3.1),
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
                    narrow[cell].value += self._counts(tile.k, reinterpret(difference, "uint8"))
            for cell, total in totals.items():
                total.value += sums_of_bytes(self.isa, narrow[cell].value)
        return {cell: total.value for cell, total in totals.items()}

    def _counts(self, k: Builder, x: Expr) -> Expr:
        if not self.isa.has("mve"):
            return popcount(x)
        # Helium cannot count, but it can load each lane from its own place in a table.
        table = k.table(np.bitwise_count(np.arange(256, dtype=np.uint8))).address(0)
        options = [splat(n, 1, "int32") for n in (8, 0, 1)]  # bits, scale, unsigned

        def gather(indices: Expr) -> Expr:
            return intrinsic("arm.mve.vldr.gather.offset", "uint8x16", table, indices, *options)

        return by_register(self.isa.block_registers, gather, k.let(x))
