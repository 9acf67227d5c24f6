"""The matrices of Winograd's method along one axis.

A filter of r taps gives m neighbouring outputs from n = m + r - 1 products, where the plain way
takes m * r. Read the filter as a polynomial and evaluate it at n points: that is the matrix G. With
V the same evaluation for n coefficients and A for m,

    outputs = A^T ((G filter) * (V^-T inputs))

Each row of V^-T is a row of integers over a divisor. Floats move the divisors into G. Integers
multiply through by their least common multiple, `scale`, and divide the outputs by it exactly.

A stride of s makes s interleaved filters of fewer taps, the phases, whose products add up before
A^T is applied.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from math import lcm

import numpy as np

from qcompile.codegen.tir import Builder, Expr, dtype_of, like, multiply_add
from qcompile.common.integers import ceil_div
from qcompile.ir import Array

POINTS = ((0, 1), (1, 1), (-1, 1), (2, 1), (-2, 1), (1, 2), (-1, 2))  # as fractions
INFINITY = (1, 0)  # always the last point; a polynomial's value there is its last coefficient
MOST_PRODUCTS = len(POINTS) + 1


@dataclass(frozen=True)
class Axis:
    """With one output it is plain: nothing is transformed, and every tap is a phase."""

    size: int  # of the filter
    stride: int
    outputs: int

    @property
    def is_plain(self) -> bool:
        return self.outputs == 1

    @property
    def phases(self) -> int:
        return self.size if self.is_plain else self.stride

    @property
    def taps(self) -> int:
        """In each phase's filter."""
        return ceil_div(self.size, self.phases)

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def last_phases(self) -> int:
        """The last product has each phase's last tap alone, which only so many phases have."""
        return self.size - (self.taps - 1) * self.phases

    @property
    def spare_inputs(self) -> int:
        """Those past the filter's end that fill up the last phase."""
        return self.phases - self.last_phases

    def _evaluation(self, coefficients: int) -> Array:
        points = [*POINTS[: self.products - 1], INFINITY]
        powers = range(coefficients)
        return np.array([[a**n * b ** (coefficients - 1 - n) for n in powers] for a, b in points])

    @cached_property
    def _inverse(self) -> tuple[Array, Array]:
        rows = np.linalg.inv(self._evaluation(self.products)).T
        divisors = [lcm(*(Fraction(x).limit_denominator(999).denominator for x in r)) for r in rows]
        return np.rint(rows * np.c_[divisors]).astype(np.int64), np.array(divisors)

    @property
    def input_matrix(self) -> Array:
        return self._inverse[0]

    @property
    def scale(self) -> int:
        return lcm(*self._inverse[1].tolist())

    @cached_property
    def least_growth(self) -> int:
        """How many times larger than any weight a transformed one may be."""
        return int(np.abs(self._evaluation(self.taps)).sum(1).max())

    def float_matrices(self) -> tuple[Array, Array]:
        """The filter's matrix and the outputs'."""
        return self._evaluation(self.taps) / np.c_[self._inverse[1]], self._evaluation(
            self.outputs
        ).T

    def integer_matrices(self, most_growth: int) -> tuple[Array, Array]:
        """The same for integers, where the outputs come out `scale` times too large.

        As much of each product's factor as `most_growth` allows goes into the weights, where it
        costs nothing.
        """
        filters, factors = self._evaluation(self.taps), self.scale // self._inverse[1]
        room = most_growth // np.abs(filters).sum(1)
        folded = np.array(
            [
                max(n for n in range(1, min(factor, most) + 1) if factor % n == 0)
                for factor, most in zip(factors, room, strict=True)
            ]
        )
        return filters * np.c_[folded], self._evaluation(self.outputs).T * (factors // folded)


axis = cache(Axis)


def apply_matrix(k: Builder, matrix: Array, values: Sequence[Expr]) -> list[Expr]:
    """`matrix @ values` in few instructions. Points come in pairs of opposite sign, so rows and
    columns often differ in signs alone, and can then share their sums and differences."""
    matrix, values = matrix.copy(), list(values)
    for first in range(len(values) - 1):
        a, b = matrix[:, first].copy(), matrix[:, first + 1].copy()
        if (np.abs(a) == np.abs(b)).all() and np.count_nonzero(a) > 2:
            x, y = values[first : first + 2]
            values[first : first + 2] = k.let(x + y), k.let(x - y)
            matrix[:, first], matrix[:, first + 1] = (a + b) // 2, (a - b) // 2
    results: list[Expr] = []
    while len(results) < len(matrix):
        row, *others = matrix[len(results) :][:2]
        if others and (np.abs(row) == np.abs(others[0])).all() and np.count_nonzero(row) > 2:
            even = k.let(_weighted_sum((row + others[0]) // 2, values))
            odd = k.let(_weighted_sum((row - others[0]) // 2, values))
            results += [k.let(even + odd), k.let(even - odd)]
        else:
            results.append(k.let(_weighted_sum(row, values)))
    return results


def _weighted_sum(factors: Array, values: Sequence[Expr]) -> Expr:
    terms = [(f, value) for f, value in zip(factors.tolist(), values, strict=True) if f]
    terms.sort(key=lambda term: (term[0] != 1, term[0] < 0))  # the cheapest to start from
    total = like(values[0], 0)
    for number, (factor, value) in enumerate(terms):
        if dtype_of(value) == "float32" and abs(factor) != 1 and number:
            total = multiply_add(value, like(value, factor), total)
            continue
        term = value if abs(factor) == 1 else value * like(value, abs(factor))
        total = total - term if factor < 0 else total + term if number else term
    return total
