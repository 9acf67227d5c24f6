"""Rounding, comparisons and masks.

A truth value is the float 0 or 1. Lowering finds the quantizers that are made of these ops.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcompile.frontend.decompositions import functions
from qcompile.frontend.torch.converters.arithmetic import add, divide, multiply, subtract
from qcompile.frontend.torch.converters.broadcasting import Operand, combined, mapped, with_constant
from qcompile.frontend.torch.value import Value, converts, supported
from qcompile.ir import Array, ops

CASTS = ("float", "bool", "byte", "char", "short", "int", "long", "to", "type", "type_as")
_SMALLEST = np.nextafter(np.float32(0), np.float32(1))
_COMPARISONS = {
    ("gt", "greater"): (1, False),
    ("ge", "greater_equal"): (1, True),
    ("lt", "less"): (-1, False),
    ("le", "less_equal"): (-1, True),
}


@converts("sign", "sgn")
def sign(input: Value) -> Value:
    """It gives 0 for 0, so it has three levels."""
    cuts = np.array([[0, _SMALLEST]], np.float32)
    return input.then(ops.Threshold(cuts, (-1, 0, 1)), ops.Decode(), ops.Affine())


@converts("round")
def nearest(input: Value) -> Value:
    return input.then(ops.Nearest())


@converts("floor")
def floor(input: Value) -> Value:
    return input.then(ops.Floor())


@converts("ceil")
def ceil(input: Value) -> Value:
    return mapped(input, functions.ceil)


@converts("trunc", "fix")
def truncate(input: Value) -> Value:
    return mapped(input, functions.truncate)


@converts("floor_divide", "floordiv")
def floor_divide(input: Operand, other: Operand) -> Value:
    return divide(input, other, rounding_mode="floor")


@converts("fake_quantize_per_tensor_affine")
def fake_quantize(
    input: Value, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Value:
    step, zero = np.float32(float(scale)), int(zero_point)
    bounds = ops.Clip(quant_min - zero, quant_max - zero)
    return input.then(ops.Affine(1 / step), ops.Nearest(), bounds, ops.Affine(step))


@converts(*CASTS)
def cast(input: Value, source: torch.dtype, target: torch.dtype) -> Value:
    if target == torch.bool and source != torch.bool:
        return not_equal(input, 0)
    return truncate(input) if source.is_floating_point and not target.is_floating_point else input


def compare(direction: int, or_equal: bool, input: Operand, other: Operand) -> Value:
    """Whether `input` is above `other`, or with a direction of -1 below it."""
    if not isinstance(input, Value):
        input, other, direction = other, input, -direction

    def threshold(bound: Array) -> ops.Threshold:
        cuts = direction * bound
        cuts = cuts if or_equal else np.nextafter(cuts, np.float32(np.inf))
        return ops.Threshold(cuts[:, None], (0, 1), np.array([direction], np.int8))

    codes = with_constant(input, other, threshold)
    codes = codes or subtract(input, other).then(threshold(np.zeros(1, np.float32)))
    return codes.then(ops.Decode(), ops.Affine())


def _comparison(direction: int, or_equal: bool) -> Callable[..., Value]:
    return lambda input, other: compare(direction, or_equal, input, other)


for _names, _kind in _COMPARISONS.items():
    converts(*_names)(_comparison(*_kind))


@converts("eq")
def equal(input: Operand, other: Operand) -> Value:
    return multiply(*(compare(direction, True, input, other) for direction in (1, -1)))


@converts("ne", "not_equal", "logical_xor", "xor")
def not_equal(input: Operand, other: Operand) -> Value:
    return negation(equal(input, other))


@converts("logical_not", "bitwise_not", "invert")
def negation(input: Value) -> Value:
    return input.then(ops.Affine(-1, 1))


@converts("logical_and", "bitwise_and", "and")
def both(input: Operand, other: Operand) -> Value:
    return multiply(input, other)


@converts("logical_or", "bitwise_or", "or")
def either(input: Operand, other: Operand) -> Value:
    return add(input, other).then(ops.Clip(0.0, 1.0))


@converts("where")
def where(condition: Operand, input: Operand, other: Operand) -> Value:
    return combined(ops.Select(), condition, input, other)


@converts("heaviside")
def heaviside(input: Value, values: Operand) -> Value:
    return where(equal(input, 0), values, compare(1, False, input, 0))


@converts("masked_fill")
def masked_fill(input: Operand, mask: Operand, value: Operand) -> Value:
    return _over(input, where(mask, value, input))


@converts("setitem")
def assign(input: Operand, index: Any, value: Operand) -> Value:
    """`x[mask] = number`, and `x[:] = y`."""
    parts = index if isinstance(index, tuple) else (index,)
    if all(part is ... or (isinstance(part, slice) and part == slice(None)) for part in parts):
        return copy(input, value)
    is_mask = isinstance(index, Value | Tensor) and _shape(index) == _shape(input)
    is_number = not isinstance(value, Value) and np.prod(np.shape(value)) == 1
    supported(
        is_mask and is_number, "assigning to part of a tensor, other than a number by a mask,"
    )
    return masked_fill(input, index, value)


@converts("copy", "fill")
def copy(input: Operand, src: Operand, non_blocking: bool = False) -> Value:
    if isinstance(src, Value):
        return _over(input, src)
    return add(multiply(input, 0), src)


@converts("zero")
def zero(input: Value) -> Value:
    return multiply(input, 0)


def _shape(x: Any) -> tuple[int, ...]:
    return x.shape if isinstance(x, Value) else tuple(x.shape[1:])


def _over(target: Operand, values: Value) -> Value:
    """`values`, broadcast to the shape of `target`."""
    if values.shape == _shape(target):
        return values
    return combined(ops.Add(), values, torch.zeros(_shape(target)))
