"""A convolution that visits only the slices in which some weight of a block is not zero."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from math import ceil

import numpy as np

from qcompile.codegen.microkernels.base import Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.direct import Direct
from qcompile.codegen.microkernels.sums import Sums
from qcompile.codegen.storage.operands import PackedWeights, Weights
from qcompile.codegen.tir import Builder, Expr, Memory, cast, divide, like, splat
from qcompile.ir import Array

MOST_NONZERO_SHARE = 0.5
LIST_INSTRUCTIONS = 4  # to read a slice's number and find its inputs


class Sparse(Direct):
    """Its weights are stored whole, since zeros compress well, and are thinned at load.

    Each block then has room for `capacity` slices. After all of them, each block has a list of
    1 + `capacity` int32: how many slices it kept, and their numbers in the window.
    """

    family = "sparse"

    def applies(self) -> bool:
        is_plain = self.conv.groups == 1 and not self.has_levels_by_filter
        if not is_plain or self.instruction.narrow_dtype or not super().applies():
            return False
        return bool(
            np.count_nonzero(self.conv.values) <= MOST_NONZERO_SHARE * self.conv.values.size
        )

    @cached_property
    def kept_slices(self) -> Array:
        """How many each block has."""
        used = self.arrange(self.conv.values != 0)
        return used.reshape(self.blocks, -1, self.slice_size).any(2).sum(1)

    @property
    def capacity(self) -> int:
        return int(self.kept_slices.max()) + 1  # a slice is copied before it is known to be kept

    @property
    def slice_size(self) -> int:
        return self.width * self.instruction.slice_depth

    @cached_property
    def inner_loop(self) -> InnerLoop:
        loop = self.loop_over(max(1, ceil(self.kept_slices.mean())))
        # Its loop is short, so the epilogue's registers count too.
        return replace(loop, most_blocks=1, spare_registers=8, weight_others=LIST_INSTRUCTIONS)

    @property
    def _bytes_before_lists(self) -> int:
        itemsize = np.dtype(self.instruction.weight_dtype).itemsize
        return self.blocks * self.capacity * self.slice_size * itemsize

    def _list(self, k: Builder, block: Expr) -> Memory:
        start = self._bytes_before_lists // 4 + block * (1 + self.capacity)
        return k.memory(self.weights, "int32").at(k.let(start))

    def pack(self) -> Weights:
        lists = 4 * self.blocks * (1 + self.capacity)
        return replace(super().pack(), made_bytes=self._bytes_before_lists + lists)

    def make_weights(self, k: Builder) -> None:
        packed = k.memory(PackedWeights(self.weights), self.instruction.weight_dtype)
        slices = self.weights.packed[0].size // self.slice_size
        with k.loop(self.blocks) as block:
            kept, numbers = k.variable(splat(0, 1, "int32")), self._list(k, block)
            with k.loop(slices) as number:
                is_used = k.variable(splat(0, 1, "int32"))
                with k.loop(self.slice_size) as n:
                    weight = k.let(packed.load((block * slices + number) * self.slice_size + n))
                    self.slice_of(k, block * self.capacity + kept.value).store(n, weight)
                    is_used.value |= cast(
                        (weight < like(weight, 0)) | (weight > like(weight, 0)), "int32"
                    )
                numbers.store(kept.value + 1, splat(0, 1, "int32") + number)
                kept.value += is_used.value
            numbers.store(0, kept.value)

    @contextmanager
    def each_slice(self, tile: Tile, sums: Sums) -> Iterator[tuple[list[Memory], list[Memory]]]:
        k, window, block = tile.k, self.conv.window, tile.first_block
        numbers = self._list(k, block)
        with sums.run(), k.loop(k.let(numbers.load(0))) as entry:
            number = k.let(numbers.load(entry + 1))
            tap, part = divide(number, self.filters.slices) if window.taps > 1 else (0, number)
            row, column = divide(tap, window.size[1])
            weights = self.slice_of(k, block * self.capacity + entry)
            yield self.inputs_at(tile, row, column, part), [weights]
