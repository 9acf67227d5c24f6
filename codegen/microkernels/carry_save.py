"""Counts the differing bits of three words at a time, for cores with no instruction for it.

A full adder turns three words into one of ones and one of twos, which leaves two to count. Part of
the adder needs only inputs, or only weights, and is done once. With a = x0 ^ x2 ^ w0 ^ w2 and
b = x1 ^ x2 ^ w1 ^ w2, the ones are the XOR of all six words, and the twos are ones ^ (a | b).
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Tile, each_cell
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.filters import share_of_rows_inside
from qcompile.codegen.microkernels.popcounts import Cells, PopcountKernel, Reader
from qcompile.codegen.storage.operands import Weights
from qcompile.codegen.tir import Builder, Expr, divide, intrinsic, join, like, splat

INSTRUCTIONS_PER_WORD = 7


def _mixed(x0: Expr, x1: Expr, x2: Expr) -> tuple[Expr, Expr, Expr]:
    return x0 ^ x2, x1 ^ x2, x0 ^ x1 ^ x2


class CarrySave(PopcountKernel):
    family = "popcount-carry-save"

    def applies(self) -> bool:
        lacks_count = self.isa.has("v") or (self.isa.is_scalar and not self.isa.has("zbb"))
        if not (lacks_count and super().applies()):
            return False
        return not self.is_masked and self.positions // self.conv.window.size[0] % 3 == 0

    @cached_property
    def inner_loop(self) -> InnerLoop:
        loop = self.loop_of(INSTRUCTIONS_PER_WORD)
        return replace(loop, spare_registers=8, visited_rows=share_of_rows_inside(self.node))

    def pack(self) -> Weights:
        words = super().pack().packed
        triples = words.reshape(-1, 3, self.stored_planes * self.width)
        return Weights(np.stack(_mixed(*triples.swapaxes(0, 1)), 1).reshape(words.shape))

    def count(self, tile: Tile, read: Reader) -> Cells:
        k, (count, first) = tile.k, read.visited
        # Without vectors, each lane is finished before the next, or their values would all spill.
        size = 1 if self.isa.is_scalar else self.width
        zero, parts = splat(0, size, "uint32"), range(0, self.width, size)
        totals = {cell: [k.variable(zero) for _ in parts] for cell in each_cell(tile)}
        with k.loop(k.hidden(divide(count, 3)[0])) as triple:
            positions = [k.let(first + 3 * triple) + n for n in range(3)]
            pixels = zip(*map(read.inputs, positions), strict=True)
            inputs = [[splat(k.let(x), size) for x in _mixed(*words)] for words in pixels]
            for (p, b), cell in totals.items():
                for lane, total in zip(parts, cell, strict=True):
                    weights = (read.weights(at, first_lane=lane, lanes=size)[b] for at in positions)
                    a, other, ones = (x ^ w for x, w in zip(inputs[p], weights, strict=True))
                    ones = k.let(ones)
                    total.value = self._add(k, total.value, ones, k.let(ones ^ (a | other)))
        return {cell: join([part.value for part in cells]) for cell, cells in totals.items()}

    def _add(self, k: Builder, total: Expr, ones: Expr, twos: Expr) -> Expr:
        def high_halves(x: Expr, bits: int, mask: int) -> Expr:
            return x >> like(x, bits) & like(x, mask)

        ones, twos = (k.let(x - high_halves(x, 1, 0x55555555)) for x in (ones, twos))
        # In a nibble, the high pair's count weighs four, where it should weigh one.
        high = high_halves(ones, 2, 0x33333333) + high_halves(twos, 2, 0x33333333) * 2
        by_nibble, low = k.let(ones + twos * 2 - high * 3), like(ones, 0x0F0F0F0F)
        by_byte = k.let((by_nibble & low) + high_halves(by_nibble, 4, 0x0F0F0F0F))
        if self.isa.has("dsp"):
            return intrinsic("arm.usada8", "uint32", by_byte, like(by_byte, 0), total)
        return total + (by_byte * like(by_byte, 0x01010101) >> like(by_byte, 24))
