"""Activations, and arithmetic between tensors and constants."""

from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcompile.frontend.torch.value import Value, converts, supported, to_array
from qcompile.ir import Array, Node, Op, ops
from qcompile.ir.types import to_channels_last

Operand = Value | Tensor | float


@converts("relu")
def relu(input: Value, inplace: bool = False) -> Value:
    return clamp(input, 0.0)


@converts("relu6")
def relu6(input: Value, inplace: bool = False) -> Value:
    return clamp(input, 0.0, 6.0)


@converts("hardtanh")
def hardtanh(input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Value:
    return clamp(input, min_val, max_val)


@converts("clamp", "clip", "clamp_min")
def clamp(input: Value, min: float | None = None, max: float | None = None) -> Value:
    lo, hi = -inf if min is None else float(min), inf if max is None else float(max)
    return input.then(ops.Clip(lo, hi))


@converts("clamp_max")
def clamp_max(input: Value, max: float) -> Value:
    return clamp(input, None, max)


@converts("leaky_relu")
def leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return input.then(ops.Leaky(np.array(negative_slope)))


@converts("abs")
def absolute(input: Value) -> Value:
    return leaky_relu(input, -1)


@converts("prelu")
def prelu(input: Value, weight: Tensor) -> Value:
    return input.then(ops.Leaky(to_array(weight)))


@converts("sigmoid")
def sigmoid(input: Value) -> Value:
    return input.then(ops.Sigmoid())


@converts("tanh")
def tanh(input: Value) -> Value:
    return input.then(ops.Affine(2), ops.Sigmoid(), ops.Affine(2, -1))


@converts("silu")
def silu(input: Value, inplace: bool = False) -> Node:
    return multiply(input, sigmoid(input))


@converts("hardsigmoid")
def hardsigmoid(input: Value, inplace: bool = False) -> Value:
    return input.then(ops.Affine(1 / 6, 0.5), ops.Clip(0.0, 1.0))


@converts("hardswish")
def hardswish(input: Value, inplace: bool = False) -> Node:
    return multiply(input, hardsigmoid(input))


@converts("softmax")
def softmax(input: Value, dim: int | None = None, log: bool = False, **_: Any) -> Value:
    implicit = 0 if input.rank in (1, 3) else 1
    supported(input.ir_axis(implicit if dim is None else dim) == 2, "softmax other than on dim 1")
    return input.then(ops.Softmax(log))


@converts("log_softmax")
def log_softmax(input: Value, dim: int | None = None, **_: Any) -> Value:
    return softmax(input, dim, log=True)


@converts("neg")
def negate(input: Value) -> Node:
    return multiply(input, -1)


@converts("add")
def add(input: Operand, other: Operand, alpha: float = 1) -> Node:
    if alpha != 1:
        other = other.then(ops.Affine(alpha)) if isinstance(other, Value) else other * alpha
    return _combine(ops.Add(), input, other)


@converts("sub", "subtract")
def subtract(input: Operand, other: Operand, alpha: float = 1) -> Node:
    return add(input, other, -alpha)


@converts("rsub")
def subtract_from(input: Operand, other: Operand) -> Node:
    return subtract(other, input)


@converts("mul", "multiply")
def multiply(input: Operand, other: Operand) -> Node:
    return _combine(ops.Multiply(), input, other)


@converts("truediv", "div", "divide")
def divide(input: Operand, other: Operand) -> Node:
    supported(not isinstance(other, Value), "dividing by a tensor that depends on the input")
    assert not isinstance(other, Value)
    return multiply(input, 1 / other)


def _combine(op: Op, a: Operand, b: Operand) -> Node:
    if not isinstance(a, Value):
        a, b = b, a
    assert isinstance(a, Value)
    if isinstance(b, Value):
        supported(a.rank == b.rank, "broadcasting between tensors of different ranks")
        supported(a.rank <= 4 or a.shape == b.shape, "broadcasting in over four dimensions")
        return op(a.node, b.node)
    values = _aligned(torch.as_tensor(b), a.rank)
    if values.shape[:2] == (1, 1) and values.size in (1, a.node.type.channels):
        affine = ops.Affine(shift=values) if isinstance(op, ops.Add) else ops.Affine(values)
        return affine(a.node)
    return op(a.node, ops.Constant(values)())


def _aligned(constant: Tensor, rank: int) -> Array:
    """A constant as [height, width, channels], broadcast as it is against `rank` dimensions."""
    values = to_array(constant).reshape((1,) * (rank - constant.dim()) + constant.shape)
    alike = values.ndim == rank and (values == values[:1]).all()
    supported(alike, "a constant that differs between samples")
    return to_channels_last(values[:1])[0]
