"""Float arithmetic. Every step rounds to float32, and the kernels round at the same steps."""

from dataclasses import dataclass
from math import inf

import numpy as np
from numpy.typing import ArrayLike

from qcompile.ir.graph import Node, Op
from qcompile.ir.types import Array, Float, Int, TensorType, require


class Elementwise(Op):
    """An op whose result at a position depends on its inputs at that position alone.

    Its array fields have one entry per channel, or a single entry for all.
    """

    @property
    def is_rising(self) -> bool:
        """True if a larger input never gives a smaller result. Such an op can cross a max-pool."""
        return False

    @property
    def is_monotonic(self) -> bool:
        """True if each channel only rises or only falls. A threshold can absorb such an op."""
        return self.is_rising

    def _store_floats(self, *fields: str) -> None:
        for name in fields:
            values = np.asarray(getattr(self, name), np.float32).reshape(-1)
            require(np.isfinite(values).all(), f"{self.name}: its {name} is not finite")
            object.__setattr__(self, name, values)

    def _check_channels(self, x: TensorType) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                require(len(value) in (1, x.channels), f"{len(value)} entries of {name} for {x}")

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float)
        self._check_channels(x)
        return x


@dataclass(frozen=True, eq=False, init=False)
class Affine(Elementwise):
    """`x * scale + shift`; also the way from integers to floats."""

    name = "affine"
    is_monotonic = True
    scale: Array
    shift: Array

    def __init__(self, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> None:
        vars(self).update(scale=scale, shift=shift)
        self._store_floats("scale", "shift")

    @property
    def is_rising(self) -> bool:
        return bool((self.scale >= 0).all())

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float, Int)
        return super().infer(TensorType(x.shape))

    def evaluate(self, node: Node, x: Array) -> Array:
        return x.astype(np.float32, copy=False) * self.scale + self.shift


@dataclass(frozen=True, eq=False)
class BatchNorm(Elementwise):
    """Normalisation by running statistics. It exists only until it is folded."""

    name = "batchnorm"
    mean: Array
    variance: Array
    weight: Array
    bias: Array
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        self._store_floats("mean", "variance", "weight", "bias")

    def as_affine(self) -> Affine:
        scale = self.weight / np.sqrt(self.variance + np.float32(self.epsilon))
        return Affine(scale, self.bias - self.mean * scale)

    def evaluate(self, node: Node, x: Array) -> Array:
        return self.as_affine().evaluate(node, x)

    def decompose(self, node: Node) -> Node:
        return self.as_affine()(node.input)


@dataclass(frozen=True, eq=False)
class Clip(Elementwise):
    """ReLU by default; also ReLU6 and Hardtanh."""

    name = "clip"
    is_rising = True
    lo: float = 0.0
    hi: float = inf

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.clip(x, np.float32(self.lo), np.float32(self.hi))


@dataclass(frozen=True, eq=False)
class Leaky(Elementwise):
    """Negative values times `slope`: LeakyReLU and PReLU."""

    name = "leaky"
    slope: Array

    def __post_init__(self) -> None:
        self._store_floats("slope")

    @property
    def is_rising(self) -> bool:
        return bool((self.slope >= 0).all())

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.where(x < 0, x * self.slope, x)


@dataclass(frozen=True, eq=False)
class Sigmoid(Elementwise):
    name = "sigmoid"
    is_exact = False

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.exp(-np.logaddexp(np.float32(0), -x))


class Broadcasting(Elementwise):
    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == 2, f"expected 2 inputs, got {len(operands)}")
        a, b = operands
        a.expect(Float)
        b.expect(Float)
        sizes = list(zip(a.shape, b.shape, strict=True))
        require(all(m == n or 1 in (m, n) for m, n in sizes), f"{a} and {b} do not broadcast")
        height, width, channels = map(max, sizes)
        return TensorType((height, width, channels))


@dataclass(frozen=True, eq=False)
class Add(Broadcasting):
    """Of floats, or of two integer tensors of one shape."""

    name = "add"

    def infer(self, *operands: TensorType) -> TensorType:
        match operands:
            case TensorType(shape, Int() as a), TensorType(other, Int() as b) if shape == other:
                return TensorType(shape, Int(a.lo + b.lo, a.hi + b.hi))
        return super().infer(*operands)

    def evaluate(self, node: Node, a: Array, b: Array) -> Array:
        return np.add(a, b)


@dataclass(frozen=True, eq=False)
class Multiply(Broadcasting):
    name = "multiply"

    def evaluate(self, node: Node, a: Array, b: Array) -> Array:
        return np.multiply(a, b)


@dataclass(frozen=True, eq=False)
class Softmax(Op):
    """Across channels; with `log`, its logarithm."""

    name = "softmax"
    is_exact = False
    log: bool = False

    def infer(self, x: TensorType) -> TensorType:
        x.expect(Float)
        return x

    def evaluate(self, node: Node, x: Array) -> Array:
        shifted = x - x.max(axis=-1, keepdims=True)
        total = np.exp(shifted).sum(axis=-1, keepdims=True)
        return shifted - np.log(total) if self.log else np.exp(shifted) / total
