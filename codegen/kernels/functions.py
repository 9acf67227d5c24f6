"""Functions of floats. exp and log are series, since a build may not call libm."""

from collections.abc import Sequence
from math import factorial, isinf, log, sqrt

from qcompile.codegen.tir import Builder, Expr, cast, like, multiply_add, reinterpret, select

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LARGEST_ARGUMENT = 87.0


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, like(x, coefficient))
    return result


def clip(k: Builder, x: Expr, lo: float, hi: float) -> Expr:
    """NaN stays NaN."""
    x = x if isinf(lo) else k.let(select(x < like(x, lo), like(x, lo), x))
    return x if isinf(hi) else select(x > like(x, hi), like(x, hi), x)


def exponential(k: Builder, x: Expr) -> Expr:
    """2^n * exp(r), with x = n ln 2 + r."""
    x = k.let(x)
    x = k.let(clip(k, x, -_LARGEST_ARGUMENT, _LARGEST_ARGUMENT))
    biased = k.let(cast(x * like(x, 1 / log(2)) + like(x, _EXPONENT_BIAS + 0.5), "int32"))
    n = k.let(cast(biased - _EXPONENT_BIAS, "float32"))
    r = k.let(x - n * like(x, _LN2_HIGH) - n * like(x, log(2) - _LN2_HIGH))
    power = reinterpret(biased << like(biased, _MANTISSA_BITS), "float32")
    return _polynomial(r, [1 / factorial(order) for order in range(8)]) * power


def logarithm(k: Builder, x: Expr) -> Expr:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), with x = 2^n * m and m near 1. For x >= 1."""
    bits = k.let(reinterpret(x, "int32"))
    scaled = reinterpret(x * like(x, sqrt(2)), "int32")
    n = k.let((scaled >> like(bits, _MANTISSA_BITS)) - _EXPONENT_BIAS)
    m = k.let(reinterpret(bits - (n << like(bits, _MANTISSA_BITS)), "float32"))
    s = k.let((m - like(m, 1)) / (m + like(m, 1)))
    series = _polynomial(k.let(s * s), [2 / order for order in (1, 3, 5, 7, 9)])
    return multiply_add(cast(n, "float32"), like(m, log(2)), series * s)


def sigmoid(k: Builder, x: Expr) -> Expr:
    return like(x, 1) / (like(x, 1) + exponential(k, like(x, 0) - x))
