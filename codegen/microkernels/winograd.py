"""A float convolution with fewer multiplications: Winograd's method, along rows only.

n products give n + 1 - r neighbouring outputs of r taps, where the plain way takes r for each. A
stride of s makes s interleaved filters of fewer taps, whose products add before they are combined.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.dots import FloatDot
from qcompile.codegen.operands import Weights
from qcompile.ir import Array
from qcompile.ir.window import Padding

OVERHEAD = 1.15


class WinogradDot(FloatDot):
    """Its tiles count runs of `outputs` pixels. Its sums round differently from the plain ones."""

    points = np.array([0.0, 1, -1, 2, -2])  # and infinity
    transform_instructions = 32
    keeps_zeros_exact = False

    def applies(self) -> bool:
        conv = self.conv
        is_plain = isinstance(conv.weight, np.ndarray) and conv.groups == 1
        fits = conv.window.dilation == (1, 1) and 1 < self.outputs < self.products
        wide = self.node.type.shape[1] >= self.outputs
        return is_plain and fits and wide and not self.streams_weights

    @property
    def products(self) -> int:
        return len(self.points) + 1

    @property
    def phases(self) -> int:
        return self.conv.window.stride[1]

    @property
    def taps(self) -> int:
        """In each phase's filter."""
        return -(-self.conv.window.size[1] // self.phases)

    @property
    def outputs(self) -> int:
        return self.products + 1 - self.taps

    def _powers(self, count: int) -> Array:
        """Evaluates a polynomial of `count` coefficients at each point."""
        return np.vstack([self.points[:, None] ** np.arange(count), np.eye(count)[-1]])

    @property
    def _scales(self) -> Array:
        """For each product, what makes the inputs' factors whole quarters."""
        gaps = np.abs(self.points[:, None] - self.points) + np.eye(len(self.points))
        return np.append(gaps.prod(1), 1)[:, None]

    @property
    def input_factors(self) -> Array:
        return (4 * np.linalg.inv(self._powers(self.products)).T * self._scales).round() / 4

    @property
    def output_factors(self) -> Array:
        return self._powers(self.outputs).T

    @property
    def grid(self) -> tuple[int, int]:
        height, width, _ = self.node.type.shape
        return height, -(-width // self.outputs)

    @property
    def halo(self) -> Padding:
        """With room for the taps that fill up the last phase."""
        (before, after), spare = self.conv.window.padding[1], self.taps * self.phases
        return (0, 0), (before, after + spare - self.conv.window.size[1])

    @cached_property
    def weights(self) -> Weights:
        mix = np.kron(self._powers(self.taps) / self._scales, np.eye(self.phases))
        return replace(super().weights, mix=mix[:, : self.conv.window.size[1]])

    def cost(self) -> float:
        (height, runs), source = self.grid, self.node.input.type
        per_register = self.weights.taps * self.steps + self.transform_instructions
        vectors = source.shape[0] * -(-self.phases * source.channels // self.target.lanes)
        sums = height * self.blocks * self.pieces * per_register
        return OVERHEAD * runs * (sums + vectors * self.transform_instructions)


class LongWinogradDot(WinogradDot):
    """Eight products. Only long filters save enough to repay its larger weights."""

    points = np.array([0.0, 1, -1, 2, -2, 0.5, -0.5])
    transform_instructions = 52

    def applies(self) -> bool:
        return self.taps > 3 and super().applies()
