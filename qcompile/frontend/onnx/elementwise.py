"""Activations and arithmetic, by way of the converters for PyTorch's."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from qcompile.frontend.onnx.tensors import (
    Call,
    Coded,
    Operand,
    constant,
    converts,
    real,
    varies,
)
from qcompile.frontend.torch.converters import arithmetic
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Node, ops

_UNARY: dict[str, Callable[[Value], Value | Node]] = {
    "Relu": arithmetic.relu,
    "Sigmoid": arithmetic.sigmoid,
    "Tanh": arithmetic.tanh,
    "HardSwish": arithmetic.hardswish,
    "Abs": arithmetic.absolute,
    "Neg": arithmetic.negate,
}
_BINARY: dict[str, Callable[[Any, Any], Node]] = {
    "Add": arithmetic.add,
    "Sum": arithmetic.add,
    "Sub": arithmetic.subtract,
    "Mul": arithmetic.multiply,
    "Div": arithmetic.divide,
}


@converts(*_UNARY)
def unary(call: Call, x: Operand) -> Value:
    result = _UNARY[call.proto.op_type](real(x))
    return result if isinstance(result, Value) else Value(result, x.shape)


@converts(*_BINARY)
def binary(call: Call, *operands: Operand) -> Operand:
    return reduce(lambda a, b: _combine(call.proto.op_type, a, b), operands)


def _combine(kind: str, a: Operand, b: Operand) -> Operand:
    if not varies(a) and kind in ("Add", "Mul"):
        a, b = b, a
    if isinstance(a, Coded) and not varies(b) and prod(b.shape) == 1:
        number = float(constant(b).item())
        if kind in ("Add", "Sub"):
            return Coded(a.codes, a.scale, a.offset + (number if kind == "Add" else -number))
        if kind in ("Mul", "Div") and number > 0:
            factor = number if kind == "Mul" else 1 / number
            return Coded(a.codes, a.scale * factor, a.offset * factor)
    operands = [real(x) if varies(x) else torch.tensor(constant(x)) for x in (a, b)]
    shape = np.broadcast_shapes(*((1, *x.shape) if varies(x) else x.shape for x in (a, b)))
    return Value(_BINARY[kind](*operands), tuple(shape[1:]))


@converts("Clip")
def clip(call: Call, x: Operand, lo: Operand | None = None, hi: Operand | None = None) -> Value:
    ends = (
        call.get(key) if end is None else constant(end).item()
        for key, end in (("min", lo), ("max", hi))
    )
    return arithmetic.clamp(real(x), *ends)


@converts("LeakyRelu")
def leaky_relu(call: Call, x: Operand) -> Value:
    return arithmetic.leaky_relu(real(x), call.get("alpha", 0.01))


@converts("PRelu")
def prelu(call: Call, x: Operand, slope: Operand) -> Value:
    slopes, value = constant(slope), real(x)
    shape = (1,) * (value.rank - slopes.ndim) + slopes.shape
    supported(slopes.size in (1, shape[1]), "a slope that differs between pixels")
    return value.then(ops.Leaky(slopes))


@converts("HardSigmoid")
def hard_sigmoid(call: Call, x: Operand) -> Value:
    return real(x).then(
        ops.Affine(call.get("alpha", 0.2), call.get("beta", 0.5)), ops.Clip(0.0, 1.0)
    )


@converts("Softmax", "LogSoftmax")
def softmax(call: Call, x: Operand) -> Value:
    value, log = real(x), call.proto.op_type == "LogSoftmax"
    if call.opset >= 13:
        return arithmetic.softmax(value, call.get("axis", -1), log)
    # Until then it took everything from its axis on as one vector.
    supported(call.get("axis", 1) % value.rank == 1, "softmax other than on dim 1")
    return arithmetic.softmax(value.reshaped((prod(x.shape),)), 1, log).reshaped(x.shape)


@converts("Identity", "Dropout")
def identity(
    call: Call, x: Operand, ratio: Operand | None = None, training: Operand | None = None
) -> Operand:
    supported(training is None or not constant(training), "dropout in training mode")
    return x


@converts("Cast")
def cast(call: Call, x: Operand) -> Operand:
    supported(call.get("to") == TensorProto.FLOAT, "a cast to anything but float32")
    return x
