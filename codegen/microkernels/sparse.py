"""Inner loops that visit only the steps at which some weight of a block is not zero."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Tile
from qcompile.codegen.microkernels.dots import (
    ByteDot,
    Dot,
    FloatDot,
    PairedByteDot,
    PairedShortDot,
    WideningDot,
)
from qcompile.codegen.operands import Weights
from qcompile.codegen.tir import Expr, divide


class _SkippingZeros(Dot):
    """The runtime lists each block's steps when it unpacks the weights."""

    shares_inputs = skips_padded_rows = False
    spare_registers = 8  # its loop is short, so the epilogue's registers count too

    def applies(self) -> bool:
        return self.conv.groups == 1 and super().applies()

    @cached_property
    def weights(self) -> Weights:
        return replace(super().weights, listed=True)

    @cached_property
    def visited_share(self) -> float:
        used = self.conv.values != 0
        if used.mean() > 0.5:
            return 1.0
        for axis, size in ((0, self.width), (3, self.unit)):
            used = np.logical_or.reduceat(used, np.arange(0, used.shape[axis], size), axis)
        return float(used.mean())

    def cost(self) -> float:
        # No input is shared between blocks, and with few pixels each sum waits for the last.
        slowdown = 1.5 if self.node.type.pixels >= self.latency else 3
        one_step = 1 / (self.conv.window.taps * self.steps)
        return super().cost() * slowdown * max(self.visited_share, one_step)

    @contextmanager
    def each_step(self, tile: Tile) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        k, weights = tile.k, self.weights
        lists = k.memory(weights, "int32")
        first = weights.blocks * weights.block_bytes // 4
        row = k.let(tile.blocks[0] * (1 + weights.taps * weights.steps) + first)
        with k.loop(k.let(lists.load(row))) as entry:
            position = k.let(lists.load(row + entry + 1))
            tap, step = divide(position, self.steps) if weights.taps > 1 else (0, position)
            yield position, *divide(tap, self.conv.window.size[1]), step


class SparseFloatDot(_SkippingZeros, FloatDot):
    pass


class SparseByteDot(_SkippingZeros, ByteDot):
    pass


class SparsePairedByteDot(_SkippingZeros, PairedByteDot):
    pass


class SparsePairedShortDot(_SkippingZeros, PairedShortDot):
    pass


class SparseWideningDot(_SkippingZeros, WideningDot):
    pass


SPARSE = (
    SparseFloatDot,
    SparseByteDot,
    SparsePairedByteDot,
    SparsePairedShortDot,
    SparseWideningDot,
)
