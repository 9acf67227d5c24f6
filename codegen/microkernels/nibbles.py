"""Popcounts by table, for WebAssembly and for x86 without a vector count."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.filters import share_of_rows_inside
from qcompile.codegen.microkernels.popcounts import Cells, PopcountKernel, Reader
from qcompile.codegen.tir import Expr, cast, intrinsic, join


class NibbleLookup(PopcountKernel):
    """Four input bits choose a table, which weight nibbles index.

    Lanes are bytes, so one `pshufb` counts four bits for a whole register of outputs.
    """

    family = "popcount-nibbles"
    register_dtype, load_bits, lane_bits = "uint8", 8, 4
    MOST_BYTES = 255 // 8
    # [byte, its half, nibble of weights]: both of a byte's tables lie together, to save indexing.
    TABLES = np.bitwise_count(
        (np.arange(256)[:, None, None] >> np.array([[0], [4]]) & 15) ^ np.arange(16)
    ).astype(np.int8)

    def applies(self) -> bool:
        can_look_up = self.isa.is_x86 or self.isa.has("simd128")
        return can_look_up and super().applies() and not self.is_masked

    @property
    def width(self) -> int:
        return self.isa.vector_bits // 8

    @cached_property
    def inner_loop(self) -> InnerLoop:
        loop = self.loop_of(4.4)
        return replace(
            loop,
            finish_instructions=4 * loop.finish_instructions,
            registers_per_block=1,
            weight_registers=2,
            # The loop is bound by issue slots, which loads take too. An input is a byte, and then
            # a table for each half of it.
            input_loads=24,
            weight_loads=10,
            most_blocks=min(2, loop.most_blocks),  # more leave too few pixels to share the weights
            visited_rows=share_of_rows_inside(self.node),
        )

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        if not self.isa.is_x86:
            return total + intrinsic("wasm.swizzle", str(total.ty), x, w)
        name = {128: "ssse3.pshuf.b.128", 256: "avx2.pshuf.b", 512: "avx512.pshuf.b.512"}
        return total + intrinsic(f"x86.{name[self.width * 8]}", str(total.ty), x, w)

    def count(self, tile: Tile, read: Reader) -> Cells:
        k = tile.k
        tables = k.table(self.TABLES)
        wide = "uint16" if self.conv.fan_in < 2**16 else "uint32"
        totals = self.zeros(tile, wide, self.width)
        with self.chunks(tile, read, self.MOST_BYTES) as run:
            narrow = self.zeros(tile, "uint8", self.width)
            with k.loop(*run) as position:
                w = read.weights(position, 0), read.weights(position, 1)
                for p, loaded in enumerate(read.inputs(position)):
                    first = k.let(cast(loaded, "int32") * 32)
                    for half, at in enumerate((first, first + 16)):
                        table = k.let(join([k.let(tables.load(at, 16))] * (self.width // 16)))
                        for b, nibbles in enumerate(w[half]):
                            total = narrow[p, b]
                            total.value = self.multiply_add(total.value, table, nibbles)
            for cell, total in totals.items():
                total.value += cast(narrow[cell].value, wide)
        return {cell: total.value for cell, total in totals.items()}
