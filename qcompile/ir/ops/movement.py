"""Ops that move values without changing them."""

from dataclasses import dataclass
from math import prod

import numpy as np

from qcompile.ir.graph import Node, Op
from qcompile.ir.types import Array, Code, Float, Int, Shape, TensorType, require


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """A tensor that is the same for every sample."""

    name = "constant"
    values: Array  # float32 [height, width, channels]

    def infer(self) -> TensorType:
        height, width, channels = self.values.shape
        return TensorType((height, width, channels))

    def evaluate(self, node: Node) -> Array:
        return self.values[None]


@dataclass(frozen=True, eq=False)
class Reshape(Op):
    """Keeps the elements' order as PyTorch sees it, that is, channels first."""

    name = "reshape"
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float, Int, Code)
        require(prod(self.shape) == prod(x.shape), f"cannot reshape {x} to {self.shape}")
        return TensorType(self.shape, x.element)

    def evaluate(self, node: Node, x: Array) -> Array:
        height, width, channels = self.shape
        reshaped = x.transpose(0, 3, 1, 2).reshape(len(x), channels, height, width)
        return reshaped.transpose(0, 2, 3, 1)


@dataclass(frozen=True, eq=False)
class Take(Op):
    """The listed channels."""

    name = "take"
    channels: Array

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float, Int, Code)
        require(
            ((self.channels >= 0) & (self.channels < x.channels)).all(),
            f"a channel lies outside {x}",
        )
        return TensorType((*x.shape[:2], len(self.channels)), x.element)

    def evaluate(self, node: Node, x: Array) -> Array:
        return x[..., self.channels]


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """Along rows (0), columns (1) or channels (2)."""

    name = "concat"
    axis: int = 2

    def infer(self, *parts: TensorType) -> TensorType:
        total = sum(part.shape[self.axis] for part in parts)
        shapes = {(*p.shape[: self.axis], total, *p.shape[self.axis + 1 :]) for p in parts}
        require(len(shapes) == 1, f"cannot join {', '.join(map(str, parts))} on axis {self.axis}")
        for part in parts:
            part.expect(Float, Code)
            require(part.element == parts[0].element, f"cannot join {parts[0]} and {part}")
        height, width, channels = shapes.pop()
        return TensorType((height, width, channels), parts[0].element)

    def evaluate(self, node: Node, *parts: Array) -> Array:
        return np.concatenate(parts, axis=self.axis + 1)


@dataclass(frozen=True, eq=False)
class Pad(Op):
    """Surrounds rows, columns and channels with `value`."""

    name = "pad"
    padding: tuple[tuple[int, int], ...]  # before and after, for each axis
    value: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float)
        require(min(map(min, self.padding)) >= 0, f"negative padding {self.padding}")
        height, width, channels = (n + sum(p) for n, p in zip(x.shape, self.padding, strict=True))
        return TensorType((height, width, channels))

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.pad(x, [(0, 0), *self.padding], constant_values=self.value)
