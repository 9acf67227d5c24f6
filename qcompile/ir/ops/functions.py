"""Elementwise functions of floats. Outside its domain each gives NaN or infinity, as IEEE says."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Node
from qcompile.ir.ops.arithmetic import Broadcasting, Elementwise
from qcompile.ir.types import Array, TensorType, require


@dataclass(frozen=True, eq=False)
class Exp(Elementwise):
    name = "exp"
    is_exact = False

    @np.errstate(over="ignore")
    def evaluate(self, node: Node, x: Array) -> Array:
        return np.exp(x)


@dataclass(frozen=True, eq=False)
class Log(Elementwise):
    """The natural logarithm."""

    name = "log"
    is_exact = False

    @np.errstate(divide="ignore", invalid="ignore")
    def evaluate(self, node: Node, x: Array) -> Array:
        return np.log(x)


@dataclass(frozen=True, eq=False)
class Sqrt(Elementwise):
    name = "sqrt"

    @np.errstate(invalid="ignore")
    def evaluate(self, node: Node, x: Array) -> Array:
        return np.sqrt(x)


@dataclass(frozen=True, eq=False)
class Erf(Elementwise):
    """The error function, from which GELU is made."""

    name = "erf"
    is_exact = False

    def evaluate(self, node: Node, x: Array) -> Array:
        from scipy.special import erf  # slow to import, and few graphs need it

        return erf(x)


@dataclass(frozen=True, eq=False)
class Nearest(Elementwise):
    """The nearest integer, ties to even. Unlike `Round` it has no range, so it stays a float."""

    name = "nearest"
    is_rising = True

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.rint(x)


@dataclass(frozen=True, eq=False)
class Floor(Elementwise):
    name = "floor"
    is_rising = True

    def evaluate(self, node: Node, x: Array) -> Array:
        return np.floor(x)


@dataclass(frozen=True, eq=False)
class DivideBy(Elementwise):
    """`x / divisor`, for a result that is then rounded.

    An affine by the reciprocal is faster, but can differ in the last bit, and so move a tie.
    """

    name = "divideby"
    is_monotonic = True
    divisor: Array

    def __post_init__(self) -> None:
        self._store_floats("divisor")
        require(self.divisor.all(), "division by zero")

    @property
    def is_rising(self) -> bool:
        return bool((self.divisor > 0).all())

    @np.errstate(over="ignore")
    def evaluate(self, node: Node, x: Array) -> Array:
        return x / self.divisor


@dataclass(frozen=True, eq=False)
class Divide(Broadcasting):
    name = "divide"

    @np.errstate(all="ignore")
    def evaluate(self, node: Node, a: Array, b: Array) -> Array:
        return np.divide(a, b)


@dataclass(frozen=True, eq=False)
class Maximum(Broadcasting):
    name = "maximum"

    def evaluate(self, node: Node, a: Array, b: Array) -> Array:
        return np.maximum(a, b)


@dataclass(frozen=True, eq=False)
class Select(Broadcasting):
    """The second input where the first is not zero, and elsewhere the third.

    Arithmetic cannot stand in for it, since the input that is not taken may be NaN or infinite.
    """

    name = "select"

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == 3, f"expected 3 inputs, got {len(operands)}")
        return super().infer(operands[0], super().infer(*operands[1:]))

    def evaluate(self, node: Node, condition: Array, yes: Array, no: Array) -> Array:
        return np.where(condition != 0, yes, no)
