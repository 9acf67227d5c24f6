"""Activations and arithmetic."""

from collections.abc import Callable
from functools import partial, reduce
from math import inf, prod

import numpy as np
from onnx import TensorProto

from qcompile.frontend.decompositions import functions
from qcompile.frontend.onnx import dtypes
from qcompile.frontend.onnx.call import STANDARD_DOMAINS, Call, converts
from qcompile.frontend.onnx.converters.logic import is_nonzero
from qcompile.frontend.onnx.converters.staircases import clipped_codes, divided
from qcompile.frontend.onnx.pointwise import combined, per_channel, pointwise, result_shape
from qcompile.frontend.onnx.tensors import Coded, Operand, constant, mapped, real, varies
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Node, ops

_UNARY: dict[str, Callable[[Node], Node]] = {
    "Abs": functions.absolute,
    "Ceil": functions.ceil,
    "Erf": ops.Erf(),
    "Exp": ops.Exp(),
    "Floor": ops.Floor(),
    "HardSwish": lambda x: ops.Multiply()(x, _hard_sigmoid(x, 1 / 6, 0.5)),
    "Log": ops.Log(),
    "Mish": functions.mish,
    "Neg": functions.negate,
    "Reciprocal": functions.reciprocal,
    "Relu": ops.Clip(),
    "Round": ops.Nearest(),
    "Sigmoid": ops.Sigmoid(),
    "Softplus": functions.softplus,
    "Softsign": functions.softsign,
    "Sqrt": ops.Sqrt(),
    "Tanh": functions.tanh,
}
_WITH_ATTRIBUTES: dict[str, Callable[[Call, Node], Node]] = {
    "Celu": lambda call, x: functions.celu(x, call.get("alpha", 1.0)),
    "Elu": lambda call, x: functions.elu(x, call.get("alpha", 1.0)),
    "Gelu": lambda call, x: functions.gelu(x, call.get("approximate") == "tanh"),
    "HardSigmoid": lambda call, x: _hard_sigmoid(x, call.get("alpha", 0.2), call.get("beta", 0.5)),
    "LeakyRelu": lambda call, x: ops.Leaky(np.array(call.get("alpha", 0.01)))(x),
    "Selu": lambda call, x: functions.selu(
        x, call.get("alpha", functions.SELU_ALPHA), call.get("gamma", functions.SELU_SCALE)
    ),
    "Swish": lambda call, x: ops.Multiply()(
        x, ops.Sigmoid()(ops.Affine(call.get("alpha", 1.0))(x))
    ),
}


def _hard_sigmoid(x: Node, slope: float, shift: float) -> Node:
    return ops.Clip(0.0, 1.0)(ops.Affine(slope, shift)(x))


@converts(*_UNARY, *_WITH_ATTRIBUTES)
@converts("Gelu", domains=(*STANDARD_DOMAINS, "com.microsoft"))
@pointwise
def unary(call: Call, x: Operand) -> Value:
    return mapped(x, _UNARY.get(call.kind) or partial(_WITH_ATTRIBUTES[call.kind], call))


@converts("Add")
@pointwise
def add(call: Call, a: Operand, b: Operand) -> Operand:
    a, b = (a, b) if varies(a) else (b, a)
    if isinstance(a, Coded) and (number := _number(call, a, b)) is not None:
        return Coded(a.codes, a.scale, a.offset + number)
    if (shift := _finite_by_channel(call, a, b)) is not None:
        return real(a).then(ops.Affine(shift=shift))
    return combined(call, ops.Add(), a, b)


@converts("Mul")
@pointwise
def multiply(call: Call, a: Operand, b: Operand) -> Operand:
    a, b = (a, b) if varies(a) else (b, a)
    if isinstance(a, Coded) and (number := _number(call, a, b)) is not None and number > 0:
        return Coded(a.codes, a.scale * number, a.offset * number)
    if (scale := _finite_by_channel(call, a, b)) is not None:
        return real(a).then(ops.Affine(scale))
    return combined(call, ops.Multiply(), a, b)


@converts("Sub")
@pointwise
def subtract(call: Call, a: Operand, b: Operand) -> Operand:
    return add(call, a, mapped(b, functions.negate) if varies(b) else -constant(b).astype(float))


@converts("Div")
@pointwise
def divide(call: Call, a: Operand, b: Operand) -> Operand:
    divisor = _finite_by_channel(call, a, b)
    if divisor is None or np.abs(divisor).min() < np.finfo(np.float32).tiny:
        return combined(call, ops.Divide(), a, b)
    if call.is_rounded:
        return divided(real(a), divisor)
    return multiply(call, a, 1 / constant(b).astype(float))


@converts("Sum", "Mean")
def total(call: Call, *operands: Operand) -> Operand:
    result = reduce(partial(add, call), sorted(operands, key=varies, reverse=True))
    return result if call.kind == "Sum" else multiply(call, result, np.array(1 / len(operands)))


@converts("Max", "Min")
def extreme(call: Call, *operands: Operand) -> Operand:
    return reduce(partial(_extreme_of_two, call), sorted(operands, key=varies, reverse=True))


@pointwise
def _extreme_of_two(call: Call, a: Operand, b: Operand) -> Operand:
    if (number := _number(call, a, b)) is not None:
        return real(a).then(ops.Clip(number) if call.kind == "Max" else ops.Clip(-inf, number))
    return combined(call, ops.Maximum() if call.kind == "Max" else functions.minimum, a, b)


@converts("Pow")
@pointwise
def power(call: Call, base: Operand, exponent: Operand) -> Value:
    if not varies(base):
        supported((constant(base) > 0).all(), "a power of a constant that is not positive")
        return mapped(multiply(call, exponent, np.log(constant(base).astype(float))), ops.Exp())
    supported(not varies(exponent), "a power whose base and exponent both depend on the input")
    distinct = np.unique(constant(exponent))
    supported(len(distinct) == 1, "an exponent that differs between elements")
    supported(result_shape(call, base, exponent) == base.shape, "broadcasting a power's base")
    return mapped(base, lambda x: functions.power(x, float(distinct[0])))


@converts("Clip")
@pointwise
def clip(call: Call, x: Operand, lo: Operand | None = None, hi: Operand | None = None) -> Operand:
    least = call.get("min", -inf) if lo is None else float(constant(lo).item())
    most = call.get("max", inf) if hi is None else float(constant(hi).item())
    least = min(least, most)
    narrowed = clipped_codes(x, least, most) if isinstance(x, Coded) else None
    return narrowed or real(x).then(ops.Clip(least, most))


@converts("PRelu")
@pointwise
def prelu(call: Call, x: Operand, slope: Operand) -> Value:
    if (slopes := _finite_by_channel(call, x, slope)) is not None:
        return real(x).then(ops.Leaky(slopes))

    def leaky(values: Node, slopes: Node) -> Node:
        return ops.Add()(ops.Clip()(values), ops.Multiply()(ops.Clip(-inf, 0.0)(values), slopes))

    return combined(call, leaky, x, slope)


@converts("Identity", "Dropout")
def identity(
    call: Call, x: Operand, ratio: Operand | None = None, training: Operand | None = None
) -> Operand:
    supported(training is None or not constant(training), "dropout in training mode")
    return x


@converts("Cast", "CastLike")
def cast(call: Call, x: Operand, like: Operand | None = None) -> Operand:
    source, target = call.input_dtype(), dtypes.result_dtype(call, 0)
    if not varies(x):
        return constant(x).astype(target)
    to = call.get("to", TensorProto.FLOAT)
    supported(dtypes.is_held_in_floats(to) and target.kind in "fiub", f"a cast to {target}")
    if target.kind == "f" or np.can_cast(source, target):
        return x
    if target.kind == "b":
        return is_nonzero(call, x)
    if source.kind == "f":  # ONNX leaves a result outside the type's range undefined
        return pointwise(lambda _, values: mapped(values, functions.truncate))(call, x)
    supported(target.kind == "i" and target.itemsize >= 4, f"a cast from {source} to {target}")
    return x


def _finite_by_channel(call: Call, x: Operand, other: Operand) -> np.ndarray | None:
    """`other`, if it is a constant that an op with a parameter for each channel of `x` can hold."""
    if not varies(x) or result_shape(call, x, other) != x.shape:
        return None
    values = per_channel(other, x.shape)
    return values if values is not None and np.isfinite(values).all() else None


def _number(call: Call, x: Operand, other: Operand) -> float | None:
    is_number = prod(other.shape) == 1 and _finite_by_channel(call, x, other) is not None
    return float(constant(other).item()) if is_number else None
