"""Convolutions. A dense layer is one with a 1x1 window."""

from dataclasses import dataclass, field
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qcompile.ir.codebook import Codebook
from qcompile.ir.graph import Node, Op
from qcompile.ir.ops.codes import unpack_bits
from qcompile.ir.types import F32, Array, Bits, Element, Float, Int, TensorType, require
from qcompile.ir.window import Window

EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """What both kinds share. Padding counts as zero; a bias is a later affine."""

    weight: Array | Codebook  # [outputs, height, width, inputs per group]
    window: Window = field(default_factory=Window)
    groups: int = 1

    @property
    def codebook(self) -> Codebook:
        assert isinstance(self.weight, Codebook)
        return self.weight

    @property
    def weight_bits(self) -> int:
        return self.weight.bits if isinstance(self.weight, Codebook) else 32

    @property
    def values(self) -> Array:
        """The weights as numbers, however they are stored."""
        return self.weight.values if isinstance(self.weight, Codebook) else self.weight

    @property
    def fan_in(self) -> int:
        return prod(self.weight.shape[1:])

    def _result(self, x: TensorType, element: Element) -> TensorType:
        outputs, *size, inputs = self.weight.shape
        require(tuple(size) == self.window.size, f"a {size} filter in a {self.window} window")
        require(
            self.groups > 0 and outputs % self.groups == 0,
            f"{outputs} filters in {self.groups} groups",
        )
        expected = inputs * self.groups
        require(expected == x.channels, f"expected {expected} channels, got {x}")
        return TensorType((*self.window.output_size(*x.shape[:2]), outputs), element)

    def _accumulator(self, lo: int, hi: int) -> Int:
        """The range of every partial sum, for inputs in [lo, hi]."""
        require(isinstance(self.weight, Codebook), "integer inputs need quantized weights")
        lo, hi = min(lo, 0), max(hi, 0)
        negative, positive = self.codebook.signed_sums
        return Int(
            int((positive * lo + negative * hi).min()), int((positive * hi + negative * lo).max())
        )

    def _correlate(self, node: Node, x: Array) -> Array:
        element = node.type.element
        wide = isinstance(element, Int) and max(-element.lo, element.hi) > EXACT_IN_FLOAT32
        dtype = np.float64 if wide else np.float32
        filters = self.values.astype(dtype, copy=False).reshape(self.groups, -1, self.fan_in)

        window = self.window
        padded = np.pad(x.astype(dtype, copy=False), [(0, 0), *window.padding, (0, 0)])
        grouped = padded.reshape(*padded.shape[:3], self.groups, -1)
        patches = sliding_window_view(grouped, (window.extent(0), window.extent(1)), axis=(1, 2))
        (sy, sx), (dy, dx) = window.stride, window.dilation
        patches = patches[:, ::sy, ::sx, :, :, ::dy, ::dx].transpose(3, 0, 1, 2, 5, 6, 4)
        sums = patches.reshape(
            self.groups, len(x) * node.type.pixels, self.fan_in
        ) @ filters.transpose(0, 2, 1)
        result = sums.transpose(1, 0, 2).reshape(len(x), *node.type.shape)
        return result.astype(node.type.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Conv(Convolution):
    """Floats in, floats out; or integers and quantized weights in, exact integers out."""

    name = "conv"
    is_exact = False

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float, Int)
        if isinstance(x.element, Int):
            return self._result(x, self._accumulator(x.element.lo, x.element.hi))
        return self._result(x, F32)

    def evaluate(self, node: Node, x: Array) -> Array:
        return self._correlate(node, x)


@dataclass(frozen=True, eq=False)
class BitConv(Convolution):
    """The integer convolution of the levels that packed bits stand for."""

    name = "bitconv"

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Bits)
        return self._result(x, self._accumulator(x.levels[0], x.levels[-1]))

    def evaluate(self, node: Node, x: Array) -> Array:
        return self._correlate(node, unpack_bits(x, node.input.type))
