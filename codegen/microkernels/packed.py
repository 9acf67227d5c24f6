"""The plain convolution on weights of 1, 2 or 4 bits that stay packed until they are loaded.

It pays where a layer waits for its weights, as dense layers and the last convolutions do.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.direct import Direct
from qcompile.codegen.storage.operands import Weights
from qcompile.codegen.tir import Builder, Expr, Memory, cast, divide, join, like, reinterpret, splat
from qcompile.ir import Array

UNPACKING_INSTRUCTIONS = 4  # to broadcast, shift, mask and subtract
EACH_BYTE = 0x01010101


def pack_pieces(indices: Array, bits: int, piece: int) -> Array:
    """8 / bits runs of `piece` indices share the bytes of one, the first in the lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(indices.reshape(-1, 8 // bits, piece) << shifts, axis=1)


class Packed(Direct):
    family = "packed"

    def applies(self) -> bool:
        instruction, inputs = self.instruction, self.conv.weight.shape[3]
        # Zero need not be a level, so there may be no places to fill.
        is_full = self.conv.groups == 1 and inputs % instruction.slice_depth == 0
        if not is_full or instruction.weight_dtype != "int8" or self.has_levels_by_filter:
            return False
        is_even = not np.diff(self.conv.codebook.levels[0], 2).any()
        return (
            self.conv.weight_bits in (1, 2, 4) and is_even and self.piece >= 4 and super().applies()
        )

    @property
    def piece(self) -> int:
        """The bytes that hold one vector of weights."""
        return self.width * self.instruction.inputs_per_lane * self.conv.weight_bits // 8

    @cached_property
    def inner_loop(self) -> InnerLoop:
        loop = super().inner_loop
        return replace(
            loop,
            block_bytes=loop.block_bytes * self.conv.weight_bits // 8,
            weight_others=loop.weight_others
            + UNPACKING_INSTRUCTIONS * self.instruction.parts_per_slice,
            spare_registers=loop.spare_registers + UNPACKING_INSTRUCTIONS,
        )

    def pack(self) -> Weights:
        indices = self.arrange(self.conv.codebook.indices)
        return Weights(pack_pieces(indices, self.conv.weight_bits, self.piece).view(np.uint32))

    def slice_of(self, k: Builder, number: Expr) -> Memory:
        words = self.piece // 4 * self.instruction.parts_per_slice
        return _Unpacking(k.memory(self.weights, "uint32").at(number * words), self)


class _Unpacking(Memory):
    """One slice, which reads as if its weights were bytes."""

    def __init__(self, words: Memory, kernel: Packed) -> None:
        self._words, self._kernel = words, kernel

    def load(self, index: Expr, lanes: int = 1) -> Expr:
        kernel = self._kernel
        bits, (lowest, second, *_) = kernel.conv.weight_bits, kernel.conv.codebook.levels[0]
        if lanes > kernel.piece:  # a whole vector, from all the runs
            count = lanes * bits // 32
            shifts = join([splat(shift, count, "uint32") for shift in range(0, 8, bits)])
            words = join([self._words.load(index * bits // 32, count)] * (8 // bits)) >> shifts
        else:  # one lane's weights, which all lie in one run
            run, start = divide(index, kernel.piece)
            shifts = splat(cast(run * bits, "uint32"), lanes // 4)
            words = self._words.load(divide(start, 4)[0], lanes // 4) >> shifts
        if kernel.isa.is_scalar:  # four bytes at a time, offset so that none carries
            words = (words & like(words, EACH_BYTE * ((1 << bits) - 1))) * int(second - lowest)
            words += like(words, EACH_BYTE * (int(lowest) + 128))
            return reinterpret(words ^ like(words, EACH_BYTE * 128), "int8")
        indices = reinterpret(words, "int8")
        indices &= like(indices, (1 << bits) - 1)
        return indices * like(indices, int(second - lowest)) + like(indices, int(lowest))
