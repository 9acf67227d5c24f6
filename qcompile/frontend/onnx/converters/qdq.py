"""ONNX's own quantization: `QuantizeLinear`, `DequantizeLinear`, and ops that include the two.

A quantized activation is a `Coded` whose value is the stored integer. Its codes leave the zero
point out, so that a layer can pad them with 0.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qcompile.frontend.onnx import dtypes
from qcompile.frontend.onnx.call import CONVERTERS, STANDARD_DOMAINS, Call, converts
from qcompile.frontend.onnx.converters import elementwise, layers, products
from qcompile.frontend.onnx.converters.staircases import by_channel, divided, scaled, stepped
from qcompile.frontend.onnx.pointwise import pointwise
from qcompile.frontend.onnx.tensors import Coded, Operand, constant, real, varies, whole_shape
from qcompile.frontend.torch.value import supported
from qcompile.ir import Array, ops

RUNTIME_DOMAIN = ("com.microsoft",)
"""ONNX Runtime's quantizer writes these ops beside the standard ones."""
_RANGES = {
    "uint8": (0, 255),
    "int8": (-128, 127),
    "uint4": (0, 15),
    "int4": (-8, 7),
    "uint2": (0, 3),
    "int2": (-2, 1),
}
_WIDE_RANGES = {"uint16": (0, 2**16 - 1), "int16": (-(2**15), 2**15 - 1)}
ONE = np.ones((), np.float32)


@converts("QuantizeLinear", domains=STANDARD_DOMAINS + RUNTIME_DOMAIN)
def quantize_linear(call: Call, x: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
    dtype = dtypes.result_dtype(call, 0)
    supported(dtype.name in _RANGES | _WIDE_RANGES, f"quantizing to {dtype}")
    scales, zeros = _along_axis(call, x, call.get("axis", 1), scale, zero)
    lo, hi = (_RANGES | _WIDE_RANGES)[dtype.name]
    if not varies(x):
        return (np.rint(constant(x) / scales) + zeros).clip(lo, hi).astype(dtype)
    return pointwise(partial(_quantized, lo, hi))(call, x, scales, zeros)


def _quantized(lo: int, hi: int, call: Call, x: Operand, scale: Operand, zero: Operand) -> Operand:
    scales, zeros = by_channel(scale, x), by_channel(zero, x)
    if (zeros != zeros[0]).any() or (lo, hi) in _WIDE_RANGES.values():
        steps = divided(real(x), scales).then(ops.Nearest(), ops.Affine(shift=zeros))
        return steps.then(ops.Clip(float(lo), float(hi)))
    lo, hi = lo - int(zeros[0]), hi - int(zeros[0])
    if isinstance(x, Coded) and not x.offset and (scales == np.float32(x.scale)).all():
        levels = x.codes.node.type.levels
        if lo <= levels[0] and levels[-1] <= hi:  # it is on this grid already, as after a pool
            return Coded(x.codes, 1.0, float(zeros[0]))
    return Coded(divided(real(x), scales).then(ops.Round(lo, hi)), 1.0, float(zeros[0]))


@converts("DequantizeLinear", domains=STANDARD_DOMAINS + RUNTIME_DOMAIN)
def dequantize_linear(
    call: Call, x: Operand, scale: Operand, zero: Operand | None = None
) -> Operand:
    return _dequantized(call, x, scale, zero, call.get("axis", 1), call.input_dtype())


def _dequantized(
    call: Call, x: Operand, scale: Operand, zero: Operand | None, axis: int, dtype: np.dtype[Any]
) -> Operand:
    scales, zeros = _along_axis(call, x, axis, scale, zero)
    bounds = _RANGES.get(dtype.name)
    if varies(x):
        return pointwise(partial(_activation, bounds))(call, x, scales, zeros)
    stored = constant(x).astype(np.float64)
    if bounds is None:
        return np.asarray((stored - zeros) * scales, np.float32)
    return stepped(stored.astype(np.float32), scales, zeros, _grid_through(stored))


def _activation(
    bounds: tuple[int, int] | None, call: Call, x: Operand, scale: Operand, zero: Operand
) -> Operand:
    scales, zeros = by_channel(scale, x), by_channel(zero, x)
    if isinstance(x, Coded):
        return scaled(x.codes, x.scale * scales, (x.offset - zeros) * scales)
    centred = real(x).then(ops.Affine(shift=-zeros))
    if bounds is None or (zeros != zeros[0]).any():
        return centred.then(ops.Affine(scales))
    codes = centred.then(ops.Round(*(end - int(zeros[0]) for end in bounds)))
    return scaled(codes, scales, np.zeros(1))


def _grid_through(integers: Array) -> Array:
    """The fewest evenly spaced levels that hold them: a `Clip` may have left a byte half empty."""
    distinct = np.unique(integers).astype(int)
    step = max(1, np.gcd.reduce(np.diff(distinct)))
    return np.arange(distinct[0], max(distinct[-1], distinct[0] + 1) + 1, step)


def _along_axis(
    call: Call, x: Operand, axis: int, scale: Operand, zero: Operand | None
) -> list[Array]:
    """The scale and the zero point, shaped to broadcast against `x`."""
    shape = whole_shape(x, call.batch)
    pair = constant(scale), np.zeros(()) if zero is None else constant(zero)
    pair = pair[0].astype(np.float32), pair[1].astype(np.float32)
    if block := call.get("block_size"):
        supported(not varies(x), "quantizing an activation in blocks")
        blocks = np.arange(shape[axis]) // block
        return [p.take(blocks, axis) if p.size > 1 else p.reshape(()) for p in pair]
    trailing = len(shape) - 1 - axis % max(len(shape), 1)
    return [p.reshape((-1, *[1] * trailing) if p.size > 1 else ()) for p in pair]


def _operand(call: Call, inputs: Any, first: int, axis: int = 1) -> Operand:
    """The real values of the input at `first`, whose scale and zero point follow it."""
    x, scale, zero = inputs[first], inputs[first + 1], (*inputs, None)[first + 2]
    return _dequantized(call, x, scale, zero, axis, call.input_dtype(first))


def _result(call: Call, y: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
    lo, hi = _RANGES[dtypes.result_dtype(call, 0).name]
    scales, zeros = _along_axis(call, y, 1, scale, zero)
    return pointwise(partial(_quantized, lo, hi))(call, y, scales, zeros)


def _real_bias(bias: Operand | None, input_scale: Operand, weight_scale: Operand) -> Array | None:
    if bias is None:
        return None
    return constant(bias) * constant(input_scale).astype(float) * constant(weight_scale)


@converts("QLinearConv")
def qlinear_conv(call: Call, *inputs: Any) -> Operand:
    bias = _real_bias((*inputs, None)[8], inputs[1], inputs[4])
    y = layers.conv(call, _operand(call, inputs, 0), _operand(call, inputs, 3, axis=0), bias)
    return _result(call, y, *inputs[6:8])


@converts("QLinearMatMul")
def qlinear_matmul(call: Call, *inputs: Any) -> Operand:
    y = products.matmul(call, _operand(call, inputs, 0, -2), _operand(call, inputs, 3, -1))
    return _result(call, y, *inputs[6:8])


@converts("ConvInteger", "MatMulInteger")
def integer_layer(call: Call, x: Operand, weight: Operand, *zeros: Operand | None) -> Operand:
    input_zero, weight_zero = (*zeros, None, None)[:2]
    is_conv = call.kind == "ConvInteger"
    x = _dequantized(call, x, ONE, input_zero, 1 if is_conv else -2, call.input_dtype(0))
    weight = _dequantized(call, weight, ONE, weight_zero, 0 if is_conv else -1, call.input_dtype(1))
    return layers.conv(call, x, weight) if is_conv else products.matmul(call, x, weight)


@converts("QGemm", domains=RUNTIME_DOMAIN)
def quantized_gemm(call: Call, *inputs: Any) -> Operand:
    weight = _operand(call, inputs, 3, axis=0 if call.get("transB") else 1)
    bias, scale, zero = (*inputs, None, None, None)[6:9]
    bias = _real_bias(bias, inputs[1], constant(inputs[4]) * call.get("alpha", 1.0))
    y = products.gemm(call, _operand(call, inputs, 0), weight, bias)
    return y if scale is None else _result(call, y, scale, zero)


@converts("QLinearAdd", "QLinearMul", domains=RUNTIME_DOMAIN)
def qlinear_binary(call: Call, *inputs: Any) -> Operand:
    combine = elementwise.add if call.kind == "QLinearAdd" else elementwise.multiply
    y = combine(call, _operand(call, inputs, 0), _operand(call, inputs, 3))
    return _result(call, y, *inputs[6:8])


@converts("QLinearSigmoid", "QLinearLeakyRelu", domains=RUNTIME_DOMAIN)
@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domains=RUNTIME_DOMAIN)
def qlinear_unary(call: Call, *inputs: Any) -> Operand:
    supported(not call.get("channels_last"), "a pool with its channels last")
    return _result(call, _as_standard(call, _operand(call, inputs, 0)), *inputs[3:5])


@converts("QLinearSoftmax", domains=RUNTIME_DOMAIN)
def qlinear_softmax(call: Call, *inputs: Any) -> Operand:
    return qlinear_unary(replace(call, opset=call.get("opset")), *inputs)


@converts("QLinearConcat", domains=RUNTIME_DOMAIN)
def qlinear_concat(call: Call, *inputs: Any) -> Operand:
    parts = (_operand(call, inputs, first) for first in range(2, len(inputs), 3))
    return _result(call, _as_standard(call, *parts), *inputs[:2])


def _as_standard(call: Call, *inputs: Operand) -> Operand:
    kind = call.kind.removeprefix("QLinear")
    return CONVERTERS["", kind](call.as_kind(kind), *inputs)
