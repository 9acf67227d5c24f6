"""Functions of vectors of floats. They are series, since a build may not call libm."""

from collections.abc import Sequence
from math import factorial, inf, isinf, log, nan, sqrt

import numpy as np

from qcompile.codegen.kernels.conversions import ROUNDER
from qcompile.codegen.tir import (
    Builder,
    Expr,
    cast,
    intrinsic,
    like,
    multiply_add,
    reinterpret,
    select,
)

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_NORMAL_ARGUMENTS = (-87.0, 87.0)  # between these, exp is a normal float
_ALL_ARGUMENTS = (-104.0, 89.0)  # beyond these, it is zero or infinite
_SHARE_ARGUMENTS = (-60.0, inf)
_LEAST_NORMAL = float(np.finfo(np.float32).tiny)
_ERF_SATURATION = 3.925  # from here on, erf rounds to 1
# A least-squares fit of erf(x) / x as a ratio of polynomials in x * x. Its error is 2e-8.
_ERF_NUMERATOR = (
    1.12837915,
    0.190594575,
    0.0527694075,
    3.77258613e-3,
    2.84844505e-4,
    2.04602289e-6,
)
_ERF_DENOMINATOR = (1, 0.502242774, 0.114183061, 0.014983269, 1.16386686e-3, 3.80477795e-5)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, like(x, coefficient))
    return result


def _bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def _two_to_the(n: Expr) -> Expr:
    return reinterpret((n + _EXPONENT_BIAS) << like(n, _MANTISSA_BITS), "float32")


def larger(a: Expr, b: Expr) -> Expr:
    """It passes over a NaN in `b`."""
    return select(b > a, b, a)


def clip(k: Builder, x: Expr, lo: float, hi: float) -> Expr:
    """NaN stays NaN."""
    x = x if isinf(lo) else k.let(select(x < like(x, lo), like(x, lo), x))
    return x if isinf(hi) else select(x > like(x, hi), like(x, hi), x)


def exponential(k: Builder, x: Expr, saturates: bool = False) -> Expr:
    """If it `saturates`, it stays within the normal floats."""
    return _exponential(k, x, _NORMAL_ARGUMENTS if saturates else _ALL_ARGUMENTS)


def share_of_largest(k: Builder, x: Expr) -> Expr:
    """exp of what is never positive. Its products cannot become subnormal, which is slow."""
    return _exponential(k, x, _SHARE_ARGUMENTS)


def _exponential(k: Builder, x: Expr, limits: tuple[float, float]) -> Expr:
    """2^n * exp(r), with x = n ln 2 + r."""
    x = k.let(clip(k, k.let(x), *limits))
    shifted = k.let(multiply_add(x, like(x, 1 / log(2)), like(x, ROUNDER)))
    minus_n = k.let(like(x, ROUNDER) - shifted)
    r = multiply_add(minus_n, like(x, _LN2_HIGH), x)
    r = k.let(multiply_add(minus_n, like(x, log(2) - _LN2_HIGH), r))
    series = _polynomial(r, [1 / factorial(order) for order in range(8)])
    n = k.let(reinterpret(shifted, "int32") - _bits_of(ROUNDER))
    if limits != _ALL_ARGUMENTS:
        return series * _two_to_the(n)
    half = k.let(n >> like(n, 1))  # 2^n itself may not be a float
    return k.let(series * _two_to_the(half)) * _two_to_the(n - half)


def logarithm(k: Builder, x: Expr) -> Expr:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), with x = 2^n * m and m near 1."""
    is_subnormal = x < like(x, _LEAST_NORMAL)
    bits = k.let(reinterpret(select(is_subnormal, x * like(x, 2**_MANTISSA_BITS), x), "int32"))
    bits = k.let(bits & like(bits, 2**31 - 1))
    n = k.let((bits - _bits_of(sqrt(0.5))) >> like(bits, _MANTISSA_BITS))
    m = k.let(reinterpret(bits - n * 2**_MANTISSA_BITS, "float32"))
    s = k.let((m - like(m, 1)) / (m + like(m, 1)))
    series = _polynomial(k.let(s * s), [2 / order for order in (1, 3, 5, 7, 9)])
    exponent = cast(select(is_subnormal, n - _MANTISSA_BITS, n), "float32")
    result = multiply_add(exponent, like(m, log(2)), series * s)
    result = select(x < like(x, inf), result, x)
    return select(x <= like(x, 0), select(x < like(x, 0), like(x, nan), like(x, -inf)), result)


def sigmoid(k: Builder, x: Expr) -> Expr:
    return like(x, 1) / (like(x, 1) + exponential(k, like(x, 0) - x, saturates=True))


def error_function(k: Builder, x: Expr) -> Expr:
    square = k.let(x * x)
    ratio = x * _polynomial(square, _ERF_NUMERATOR) / _polynomial(square, _ERF_DENOMINATOR)
    return select(square > like(x, _ERF_SATURATION**2), _with_sign_of(x, 1), ratio)


def nearest_whole(k: Builder, x: Expr) -> Expr:
    """Ties go to even. A float of 2^23 or more has no fraction, so adding that much rounds it."""
    large = k.let(_with_sign_of(x, 2**_MANTISSA_BITS))
    is_small = intrinsic("fabs", str(x.ty), x) < like(x, 2**_MANTISSA_BITS)
    return select(is_small, k.let(x + large) - large, x)


def _with_sign_of(x: Expr, magnitude: float) -> Expr:
    return intrinsic("copysign", str(x.ty), like(x, magnitude), x)
