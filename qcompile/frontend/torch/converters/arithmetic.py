"""Arithmetic."""

from collections.abc import Callable
from functools import partial
from math import inf, log

import torch

from qcompile.frontend.decompositions import functions
from qcompile.frontend.torch.converters.broadcasting import Operand, combined, mapped, with_constant
from qcompile.frontend.torch.value import Value, converts, supported
from qcompile.ir import Node, ops

_FUNCTIONS: dict[tuple[str, ...], Callable[[Node], Node]] = {
    ("abs", "absolute"): functions.absolute,
    ("neg", "negative"): functions.negate,
    ("reciprocal",): functions.reciprocal,
    ("square",): partial(functions.power, exponent=2),
    ("sqrt",): ops.Sqrt(),
    ("rsqrt",): partial(functions.power, exponent=-0.5),
    ("exp",): ops.Exp(),
    ("exp2",): partial(functions.exponential, base=2),
    ("log",): ops.Log(),
    ("log2",): lambda x: ops.Affine(1 / log(2))(ops.Log()(x)),
    ("log10",): lambda x: ops.Affine(1 / log(10))(ops.Log()(x)),
    ("log1p",): lambda x: ops.Log()(ops.Affine(shift=1)(x)),
    ("erf",): ops.Erf(),
}


def _unary(function: Callable[[Node], Node]) -> Callable[[Value], Value]:
    return lambda input: mapped(input, function)


for _names, _function in _FUNCTIONS.items():
    converts(*_names)(_unary(_function))


@converts("add")
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    if alpha != 1:
        other = multiply(other, alpha) if isinstance(other, Value) else other * alpha
    a, b = _value_first(input, other)
    return with_constant(a, b, lambda shift: ops.Affine(shift=shift)) or combined(ops.Add(), a, b)


@converts("sub", "subtract")
def subtract(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return add(input, other, alpha=-alpha)


@converts("rsub")
def subtract_from(input: Operand, other: Operand) -> Value:
    return subtract(other, input)


@converts("mul", "multiply")
def multiply(input: Operand, other: Operand) -> Value:
    a, b = _value_first(input, other)
    return with_constant(a, b, ops.Affine) or combined(ops.Multiply(), a, b)


@converts("div", "divide", "true_divide", "truediv")
def divide(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    quotient = with_constant(input, other, ops.DivideBy) or combined(ops.Divide(), input, other)
    if rounding_mode is None:
        return quotient
    return mapped(quotient, ops.Floor() if rounding_mode == "floor" else functions.truncate)


@converts("rdiv", "rtruediv")
def divide_into(input: Operand, other: Operand) -> Value:
    return divide(other, input)


@converts("pow")
def power(input: Operand, exponent: Operand) -> Value:
    if not isinstance(input, Value):
        supported(
            bool((torch.as_tensor(input) > 0).all()), "a power of a base that is not positive"
        )
        return multiply(exponent, torch.as_tensor(input).log()).then(ops.Exp())
    is_number = not isinstance(exponent, Value) and len(torch.as_tensor(exponent).unique()) == 1
    if isinstance(exponent, Value) or not is_number:  # this holds for a positive base
        return multiply(input.then(ops.Log()), exponent).then(ops.Exp())
    number = float(torch.as_tensor(exponent, dtype=torch.float64).max())
    return mapped(input, partial(functions.power, exponent=number))


@converts("rpow")
def power_of(input: Operand, base: Operand) -> Value:
    return power(base, input)


@converts("maximum")
def maximum(input: Operand, other: Operand) -> Value:
    a, b = _value_first(input, other)
    if (bound := _number(a, b)) is not None:
        return a.then(ops.Clip(bound, inf))
    return combined(ops.Maximum(), a, b)


@converts("minimum")
def minimum(input: Operand, other: Operand) -> Value:
    a, b = _value_first(input, other)
    if (bound := _number(a, b)) is not None:
        return a.then(ops.Clip(-inf, bound))
    return combined(functions.minimum, a, b)


@converts("addcmul")
def add_product(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Value:
    if isinstance(tensor1, Value) or isinstance(tensor2, Value):
        return add(input, multiply(tensor1, tensor2), alpha=value)
    return add(input, tensor1 * tensor2, alpha=value)


def _value_first(a: Operand, b: Operand) -> tuple[Value, Operand]:
    first, second = (a, b) if isinstance(a, Value) else (b, a)
    assert isinstance(first, Value)
    return first, second


def _number(x: Value, other: Operand) -> float | None:
    """The one value that a constant holds, if it adds nothing to the shape of `x`."""
    shifted = with_constant(x, other, lambda shift: ops.Affine(shift=shift))
    op = shifted.stored.op if shifted else None
    return op.shift.item() if isinstance(op, ops.Affine) and op.shift.size == 1 else None
