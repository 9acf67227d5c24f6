"""Resizing with a filter."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Node, Op
from qcompile.ir.types import Array, Float, TensorType, require


@dataclass(frozen=True, eq=False)
class Resample(Op):
    """Each output row is a weighted sum of input rows, and then likewise for columns.

    Bilinear, bicubic and antialiased resizing differ only in these tables.
    """

    name = "resample"
    is_exact = False
    rows: Array  # int32 [output rows, taps]: the input rows that each one sums
    row_weights: Array  # float32, of the same shape
    columns: Array
    column_weights: Array

    def taps(self, axis: int) -> tuple[Array, Array]:
        """The indices and the weights for rows (0) or columns (1)."""
        return (self.columns, self.column_weights) if axis else (self.rows, self.row_weights)

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float)
        for axis in (0, 1):
            indices, weights = self.taps(axis)
            require(indices.ndim == 2 and indices.shape == weights.shape, "each tap needs a weight")
            require(0 <= indices.min() <= indices.max() < x.shape[axis], f"a tap lies outside {x}")
        return TensorType((len(self.rows), len(self.columns), x.channels))

    def evaluate(self, node: Node, x: Array) -> Array:
        x = np.einsum("nytxc,yt->nyxc", x[:, self.rows], self.row_weights)
        return np.einsum("nyxtc,xt->nyxc", x[:, :, self.columns], self.column_weights)
