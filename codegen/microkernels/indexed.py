"""The plain convolution on weights that stay as packed indices into their levels.

It suits any levels and any arithmetic, and spends time on each weight to save memory.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.direct import Direct
from qcompile.codegen.microkernels.packed import pack_pieces
from qcompile.codegen.storage.operands import Weights
from qcompile.codegen.tir import Builder, Expr, Memory, cast, divide, join, like, splat, take
from qcompile.ir import Codebook

UNPACKING_INSTRUCTIONS = 3  # for each lane: to shift, mask and load


class Indexed(Direct):
    family = "indexed"

    def applies(self) -> bool:
        if not (self.isa.for_size and isinstance(self.conv.weight, Codebook)):
            return False
        is_full = self.conv.groups == self.instruction.slice_depth == 1  # zero may not be a level
        is_smaller = self.bits < 8 * np.dtype(self.instruction.weight_dtype).itemsize
        return is_full and (is_smaller or self.has_levels_by_filter) and super().applies()

    @property
    def bits(self) -> int:
        return 1 << (self.conv.weight_bits - 1).bit_length()

    @property
    def piece(self) -> int:
        """The bytes that hold one vector of weights."""
        return self.width * self.bits // 8

    @cached_property
    def inner_loop(self) -> InnerLoop:
        loop = super().inner_loop
        return replace(
            loop,
            block_bytes=loop.slices * self.piece,
            weight_others=UNPACKING_INSTRUCTIONS * self.isa.lanes,
            spare_registers=loop.spare_registers + 2,
        )

    def pack(self) -> Weights:
        return Weights(pack_pieces(self.arrange(self.conv.codebook.indices), self.bits, self.piece))

    def slice_of(self, k: Builder, number: Expr) -> Memory:
        return _LookingUp(k, self, number)


class _LookingUp(Memory):
    """One slice, which reads as if its weights were stored whole."""

    def __init__(self, k: Builder, kernel: Indexed, number: Expr) -> None:
        self._k, self._kernel, self._number = k, kernel, number

    def load(self, index: Expr, lanes: int = 1) -> Expr:
        k, kernel = self._k, self._kernel
        stored = k.memory(kernel.weights, "uint8").load(self._number * kernel.piece, kernel.piece)
        piece, mask = k.let(cast(stored, "int32")), (1 << kernel.bits) - 1
        parts = [piece >> like(piece, shift) for shift in range(0, 8, kernel.bits)]
        indices = k.let(join(parts) & splat(mask, lanes, "int32"))

        levels, first, stride = kernel.conv.codebook.levels, 0, 0
        if kernel.has_levels_by_filter:
            levels, stride = kernel.by_block(levels.T).T, levels.shape[1]
            first = k.let(divide(self._number, kernel.inner_loop.slices)[0] * lanes * stride)
        table = k.table(levels.astype(kernel.instruction.weight_dtype))
        return join([table.load(take(indices, n, 1) + first + n * stride) for n in range(lanes)])
