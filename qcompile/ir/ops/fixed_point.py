"""Integer arithmetic that takes the place of floats on a core with no FPU."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Node
from qcompile.ir.ops.arithmetic import Elementwise
from qcompile.ir.types import Array, Int, TensorType, require


@dataclass(frozen=True, eq=False)
class Rescale(Elementwise):
    """`x * multiplier / 2**shift`, rounded with ties to even, plus `offset`, held to [lo, hi]."""

    name = "rescale"
    multiplier: Array  # int32, like the offset
    shift: int
    offset: Array
    lo: int
    hi: int

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Int)
        self._check_channels(x)
        require(0 <= self.shift < 63, f"a shift of {self.shift} bits")
        require(max(map(abs, self.unclipped_range(x))) < 2**31, "the result may overflow")
        return TensorType(x.shape, Int(self.lo, self.hi))

    def unclipped_range(self, x: TensorType) -> tuple[int, int]:
        assert isinstance(x.element, Int)
        ends = self._unclipped(np.array([[x.element.lo], [x.element.hi]]))
        return int(ends.min()), int(ends.max())

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.clip(self._unclipped(x), self.lo, self.hi).astype(np.int32)

    def _unclipped(self, x: Array) -> Array:
        product = x.astype(np.int64) * self.multiplier
        if self.shift:
            product += 2 ** (self.shift - 1) - 1 + (product >> self.shift & 1)
        return (product >> self.shift) + self.offset
