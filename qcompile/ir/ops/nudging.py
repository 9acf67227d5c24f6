"""Integer channels that shift one another by a few steps."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Node, Op
from qcompile.ir.types import Array, Int, TensorType, require


@dataclass(frozen=True, eq=False)
class Nudge(Op):
    """`x`, plus a weighted sum of the stairs that its other channels stand on.

    Each staircase starts at its entry of `floors`, and rises by one at each of its `cuts`.
    """

    name = "nudge"
    cuts: Array  # int32 [staircases, cuts]; a short row ends in cuts that `x` cannot reach
    floors: Array  # int32 [staircases]
    edges: Array  # int32 [edges, 4]: the staircase, the channel read, the one changed, the weight

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Int)
        assert isinstance(x.element, Int)
        require(self.cuts.ndim == 2 and self.floors.shape == self.cuts.shape[:1], "unequal stairs")
        require(self.edges.ndim == 2 and self.edges.shape[1] == 4, "an edge has four numbers")
        places, limits = self.edges[:, :3], (len(self.cuts), x.channels, x.channels)
        require(((places >= 0) & (places < limits)).all(), f"an edge lies outside {x}")
        stairs, _, targets, weights = self.edges.T.astype(np.int64)
        tops = self.floors + (self.cuts <= x.element.hi).sum(1)
        highest = np.maximum(np.abs(self.floors), np.abs(tops))
        reach = int(np.bincount(targets, np.abs(weights) * highest[stairs], 1).max())
        return TensorType(x.shape, Int(x.element.lo - reach, x.element.hi + reach))

    def evaluate(self, node: Node, x: Array) -> Array:
        result = x.astype(np.float64)  # exact, and NumPy multiplies floats far faster
        for number, (cuts, floor) in enumerate(zip(self.cuts, self.floors, strict=True)):
            _, sources, targets, weights = self.edges[self.edges[:, 0] == number].T
            matrix = np.zeros((node.type.channels,) * 2)
            np.add.at(matrix, (sources, targets), weights)
            result += (floor + (x[..., None] >= cuts).sum(-1)) @ matrix
        return result.astype(np.int32)
