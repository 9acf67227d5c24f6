"""Activations and arithmetic."""

from math import inf, log, pi, sqrt

import numpy as np

from qcompile.ir import Node, ops

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
MISH_SATURATION = 20.0  # from here on, Mish is the identity in float32


def negate(x: Node) -> Node:
    return ops.Affine(-1)(x)


def absolute(x: Node) -> Node:
    return ops.Leaky(np.array(-1))(x)


def subtract(a: Node, b: Node) -> Node:
    return ops.Add()(a, negate(b))


def minimum(a: Node, b: Node) -> Node:
    return negate(ops.Maximum()(negate(a), negate(b)))


def ceil(x: Node) -> Node:
    return negate(ops.Floor()(negate(x)))


def truncate(x: Node) -> Node:
    """Rounds towards zero."""
    return ops.Add()(ops.Floor()(ops.Clip()(x)), ceil(ops.Clip(-inf, 0.0)(x)))


def reciprocal(x: Node) -> Node:
    return ops.Divide()(ops.Constant(np.ones((1, 1, 1), np.float32))(), x)


def power(x: Node, exponent: float) -> Node:
    """A negative `x` gives NaN unless the exponent is whole."""
    if exponent < 0:
        return reciprocal(power(x, -exponent))
    if exponent == 0:
        return ops.Affine(0, 1)(x)
    if exponent == 0.5:
        return ops.Sqrt()(x)
    if exponent % 1:
        return ops.Exp()(ops.Affine(exponent)(ops.Log()(x)))
    if exponent == 1:
        return x
    root = power(x, exponent // 2)
    square = ops.Multiply()(root, root)
    return ops.Multiply()(square, x) if exponent % 2 else square


def exponential(x: Node, base: float) -> Node:
    """`base ** x`, for a positive base."""
    return ops.Exp()(ops.Affine(log(base))(x))


def tanh(x: Node) -> Node:
    return ops.Affine(2, -1)(ops.Sigmoid()(ops.Affine(2)(x)))


def gelu(x: Node, approximate: bool = False) -> Node:
    """With `approximate`, the form that uses tanh."""
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        factor = 2 * sqrt(2 / pi)
        slope = ops.Affine(0.044715 * factor, factor)(power(x, 2))
        gate = ops.Sigmoid()(ops.Multiply()(x, slope))
    else:
        gate = ops.Affine(0.5, 0.5)(ops.Erf()(ops.Affine(sqrt(0.5))(x)))
    return ops.Multiply()(x, gate)


def elu(x: Node, alpha: float = 1.0) -> Node:
    below_zero = ops.Affine(alpha, -alpha)(ops.Exp()(ops.Clip(-inf, 0.0)(x)))
    return ops.Add()(ops.Clip()(x), below_zero)


def selu(x: Node, alpha: float = SELU_ALPHA, scale: float = SELU_SCALE) -> Node:
    return ops.Affine(scale)(elu(x, alpha))


def celu(x: Node, alpha: float = 1.0) -> Node:
    below_zero = ops.Exp()(ops.Affine(1 / alpha)(ops.Clip(-inf, 0.0)(x)))
    return ops.Add()(ops.Clip()(x), ops.Affine(alpha, -alpha)(below_zero))


def softplus(x: Node, beta: float = 1.0) -> Node:
    """As `max(x, 0) + log(1 + exp(-|x|))`, which cannot overflow."""
    if beta != 1:
        return ops.Affine(1 / beta)(softplus(ops.Affine(beta)(x)))
    tail = ops.Log()(ops.Affine(shift=1)(ops.Exp()(negate(absolute(x)))))
    return ops.Add()(ops.Clip()(x), tail)


def softsign(x: Node) -> Node:
    return ops.Divide()(x, ops.Affine(shift=1)(absolute(x)))


def mish(x: Node) -> Node:
    """`tanh(softplus(x))` is `n / (n + 2)`, where `n = e * (e + 2)` and `e = exp(x)`."""
    e = ops.Exp()(ops.Clip(-inf, MISH_SATURATION)(x))
    n = ops.Multiply()(e, ops.Affine(shift=2)(e))
    return ops.Multiply()(x, ops.Divide()(n, ops.Affine(shift=2)(n)))
