"""Ops that make codes from numbers, and numbers or bits from codes."""

from dataclasses import dataclass, field

import numpy as np

from qcompile.ir.graph import Node
from qcompile.ir.ops.arithmetic import Elementwise
from qcompile.ir.types import (
    MAX_LEVELS,
    WORD_BITS,
    Array,
    Bits,
    Code,
    Float,
    Int,
    TensorType,
    require,
)


@dataclass(frozen=True, eq=False)
class Threshold(Elementwise):
    """How many of its channel's `cuts` the value `sign * x` reaches, as an index into `levels`.

    The cuts have the input's kind: float32 for floats, int32 for integers.
    """

    name = "threshold"
    cuts: Array  # [1 or channels, len(levels) - 1]
    levels: tuple[int, ...]
    sign: Array = field(default_factory=lambda: np.ones(1, np.int8))

    @property
    def is_rising(self) -> bool:
        return bool((self.sign > 0).all())

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float, Int)
        self._check_channels(x)
        require(self.cuts.dtype == x.dtype, f"{self.cuts.dtype} cuts for {x}")
        require(
            self.cuts.shape[1:] == (len(self.levels) - 1,),
            f"cuts of shape {self.cuts.shape} for {len(self.levels)} levels",
        )
        require((np.abs(self.sign) == 1).all(), "each sign must be 1 or -1")
        return TensorType(x.shape, Code(self.levels))

    def evaluate(self, node: Node, x: Array) -> Array:
        signed = x * self.sign.astype(x.dtype)
        code = np.zeros(x.shape, np.uint8)
        for cut in self.cuts.T:
            code += signed >= cut
        return code


@dataclass(frozen=True, eq=False)
class Round(Elementwise):
    """The nearest integer in [lo, hi], ties to even: evenly spaced cuts without their table."""

    name = "round"
    is_rising = True
    lo: int
    hi: int

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float, Int)
        require(self.hi - self.lo < MAX_LEVELS, f"a code has at most {MAX_LEVELS} levels")
        return TensorType(x.shape, Code(tuple(range(self.lo, self.hi + 1))))

    def evaluate(self, node: Node, x: Array) -> Array:
        return (np.rint(np.fmin(np.fmax(x, self.lo), self.hi)) - self.lo).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class Decode(Elementwise):
    """A code's level. The range includes zero, with which a convolution pads."""

    name = "decode"

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Code)
        return TensorType(x.shape, Int(min(x.levels[0], 0), max(x.levels[-1], 0)))

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.array(node.input.type.levels, np.int32)[x]


@dataclass(frozen=True, eq=False)
class Pack(Elementwise):
    """Codes as bit planes: [batch, height, width, plane, word] in the interpreter."""

    name = "pack"

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Code)
        return TensorType(x.shape, Bits(x.levels))

    def evaluate(self, node: Node, x: Array) -> Array:
        bits = np.moveaxis(Bits(node.type.levels).planes.bits.astype(np.uint8)[x], -1, -2)
        whole_words = np.pad(bits, [(0, 0)] * 4 + [(0, -x.shape[-1] % WORD_BITS)])
        return np.packbits(whole_words, axis=-1, bitorder="little").copy().view(np.uint32)


def unpack_bits(words: Array, packed: TensorType) -> Array:
    """The integer levels that a packed tensor holds."""
    as_bytes = np.ascontiguousarray(words).view(np.uint8)
    bits = np.unpackbits(as_bytes, axis=-1, count=packed.channels, bitorder="little")
    weights = Bits(packed.levels).planes.weights.astype(np.int32)
    return (bits * weights.T).sum(axis=-2, dtype=np.int32) + packed.levels[0]
