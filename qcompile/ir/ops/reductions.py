"""Ops that combine the channels of each pixel. Pools do the same for rows and columns."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Node, Op
from qcompile.ir.ops.arithmetic import Add, Affine, Multiply
from qcompile.ir.ops.functions import Divide, Sqrt
from qcompile.ir.types import Array, Float, TensorType, require

LARGEST_INDEX = 2**24
"""Up to here, a float32 holds every integer."""


@dataclass(frozen=True, eq=False)
class SumChannels(Op):
    name = "sumchannels"
    is_exact = False

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float)
        return TensorType((*x.shape[:2], 1))

    def evaluate(self, node: Node, x: Array) -> Array:
        return x.sum(axis=-1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Standardize(Op):
    """Each pixel's channels to mean 0 and variance 1: layer norm, before its affine."""

    name = "standardize"
    is_exact = False
    epsilon: float = 1e-5

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float)
        return x

    def deviation(self, x: Array) -> Array:
        return np.sqrt(x.var(axis=-1, keepdims=True) + np.float32(self.epsilon))

    def evaluate(self, node: Node, x: Array) -> Array:
        return (x - x.mean(axis=-1, keepdims=True)) / self.deviation(x)

    def decompose(self, node: Node) -> Node:
        x, share = node.input, 1 / node.type.channels
        centred = Add()(x, Affine(-share)(SumChannels()(x)))
        variance = Affine(share, self.epsilon)(SumChannels()(Multiply()(centred, centred)))
        return Divide()(centred, Sqrt()(variance))


@dataclass(frozen=True, eq=False)
class TopK(Op):
    """Each pixel's `count` largest channels, largest first; of equal ones, the first.

    With `indices`, the result is their channel numbers, as floats. NaN ranks as minus infinity.
    """

    name = "topk"
    count: int = 1
    indices: bool = False

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float)
        require(0 < self.count <= x.channels, f"cannot take {self.count} channels of {x}")
        require(x.channels <= LARGEST_INDEX, f"{x} has over {LARGEST_INDEX:,} channels")
        return TensorType((*x.shape[:2], self.count))

    def evaluate(self, node: Node, x: Array) -> Array:
        order = np.argsort(-np.fmax(x, -np.inf), axis=-1, kind="stable")[..., : self.count]
        return order.astype(np.float32) if self.indices else np.take_along_axis(x, order, -1)
