"""QONNX's quantizers, FINN's thresholds, and ONNX's own quantize and dequantize."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto

from qcompile.errors import look_up
from qcompile.frontend.onnx.tensors import (
    Call,
    Coded,
    Operand,
    Stepped,
    constant,
    converts,
    real,
    varies,
)
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, ops
from qcompile.ir.cuts import float_cuts
from qcompile.ir.types import MAX_LEVELS

OPS = {"BipolarQuant", "Quant", "IntQuant", "MultiThreshold"}
DOMAINS = {"qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas", "finn", ""}
MOST_COMPARED_LEVELS = 16  # up to here, cuts are found that place even ties as the file does

ROUNDING: dict[str, Callable[[Array], Array]] = {
    "ROUND": np.rint,
    "HALF_EVEN": np.rint,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "UP": lambda x: np.sign(x) * np.ceil(np.abs(x)),
    "DOWN": np.trunc,
    "HALF_UP": lambda x: np.sign(x) * np.floor(np.abs(x) + np.float32(0.5)),
    "HALF_DOWN": lambda x: np.sign(x) * np.ceil(np.abs(x) - np.float32(0.5)),
}
_RANGES = {
    TensorProto.UINT8: (0, 255),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT4: (-8, 7),
}


def _bipolar(x: Array) -> Array:
    return np.where(x >= 0, 1, -1)


@converts("BipolarQuant")
def bipolar_quant(call: Call, x: Operand, scale: Operand) -> Operand:
    scale = constant(scale)
    if not varies(x):
        return _stepped(_bipolar(constant(x)), scale, np.zeros(1), np.array([-1, 1]))
    value = real(x)
    return _scaled(_staircase(value, _bipolar, (-1, 1)), _by_channel(scale, value), np.zeros(1))


@converts("Quant", "IntQuant")
def int_quant(call: Call, x: Operand, scale: Operand, zero: Operand, width: Operand) -> Operand:
    scale, zero, bits = constant(scale), constant(zero), int(constant(width).item())
    signed, narrow = call.get("signed", 1), call.get("narrow", 0)
    rounding = look_up("rounding mode", call.get("rounding_mode", "ROUND").upper(), ROUNDING)
    supported(1 <= bits <= 64, f"a width of {bits} bits")
    lo, hi = (
        (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1 - narrow)
    )
    is_bipolar = bits == 1 and signed
    levels = range(-1, 2, 2) if is_bipolar else range(lo, hi + 1)

    def integers(values: Array, scale: Array, zero: Array) -> Array:
        with np.errstate(over="ignore"):
            steps = values / scale + zero
        return _bipolar(steps) if is_bipolar else rounding(steps.clip(float(lo), float(hi)))

    if not varies(x):
        rounded = integers(constant(x), scale, zero)
        if bits > 8:
            return ((rounded - zero) * scale).astype(np.float32)
        return _stepped(rounded, scale, zero, np.array(levels))
    supported(bits <= 8, f"an activation of {bits} bits")
    value = real(x)
    scale, zero = _by_channel(scale, value), _by_channel(zero, value)
    supported((scale > 0).all(), "a scale that is not positive")
    if len(levels) <= MOST_COMPARED_LEVELS or rounding is not np.rint:
        codes = _staircase(value, lambda probe: integers(probe, scale, zero), tuple(levels))
    elif zero.size == 1 and zero[0] % 2 == 0:  # an odd one would turn ties the other way
        return _rounded(value, scale, int(zero[0]), lo, hi)
    else:
        codes = value.then(ops.Affine(1 / scale, zero), ops.Round(lo, hi))
    return _scaled(codes, scale, -zero * scale)


@converts("MultiThreshold")
def multi_threshold(call: Call, x: Operand, thresholds: Operand) -> Operand:
    value, cuts = real(x), np.sort(constant(thresholds).astype(np.float32), axis=1)
    layout = call.get("data_layout") or ("NWC" if value.rank == 3 else "NC")
    supported(
        layout.find("C") == 1 or len(cuts) == 1 or value.rank == 2,
        f"thresholds by channel in the layout {layout}",
    )
    codes = value.then(ops.Threshold(cuts, tuple(range(cuts.shape[1] + 1))))
    return _scaled(
        codes, np.array([call.get("out_scale", 1.0)]), np.array([call.get("out_bias", 0.0)])
    )


@converts("Sign")
def sign(call: Call, x: Operand) -> Operand:
    """ONNX's gives 0 for 0, so it has three levels."""
    return Coded(_staircase(real(x), np.sign, (-1, 0, 1)))


@converts("QuantizeLinear")
def quantize_linear(call: Call, x: Operand, scale: Operand, zero: Operand | None = None) -> Operand:
    kind = call.get("output_dtype") or TensorProto.UINT8
    if zero is not None:
        kind = onnx.helper.np_dtype_to_tensor_dtype(constant(zero).dtype)
    supported(kind in _RANGES, f"quantizing to {TensorProto.DataType.Name(kind)}")
    value = real(x)
    scale, zero = (_by_channel(p, value) for p in _along_axis(call, value.rank, scale, zero))
    supported((zero == zero[0]).all(), "a zero point for each channel of an activation")
    codes = value.then(
        ops.Affine(1 / scale), ops.Round(*(end - int(zero[0]) for end in _RANGES[kind]))
    )
    return Coded(codes, 1.0, float(zero[0]))


@converts("DequantizeLinear")
def dequantize_linear(
    call: Call, x: Operand, scale: Operand, zero: Operand | None = None
) -> Operand:
    if isinstance(x, Coded):
        scale, zero = (
            _by_channel(p, x.codes) for p in _along_axis(call, x.codes.rank, scale, zero)
        )
        return _scaled(x.codes, x.scale * scale, (x.offset - zero) * scale)
    stored = constant(x)
    scale, zero = _along_axis(call, stored.ndim, scale, zero)
    kind = onnx.helper.np_dtype_to_tensor_dtype(stored.dtype)
    if kind not in _RANGES:
        return ((stored.astype(np.float64) - zero) * scale).astype(np.float32)
    return _stepped(
        stored.astype(np.float32), scale, zero, np.arange(_RANGES[kind][0], _RANGES[kind][1] + 1)
    )


def _along_axis(call: Call, rank: int, scale: Operand, zero: Operand | None) -> list[Array]:
    supported(not call.get("block_size"), "quantization in blocks")
    shape = (-1, *[1] * (rank - 1 - call.get("axis", 1) % max(rank, 1)))
    pair = constant(scale), np.zeros(()) if zero is None else constant(zero)
    return [p.astype(np.float32).reshape(shape if p.size > 1 else ()) for p in pair]


def _by_channel(parameter: Array, x: Value) -> Array:
    shape = (1,) * (x.rank - parameter.ndim) + parameter.shape
    supported(parameter.size in (1, shape[1]), "a quantizer that differs between pixels")
    return parameter.astype(np.float32).ravel()


def _staircase(x: Value, function: Callable[[Array], Array], levels: tuple[int, ...]) -> Value:
    shape = len(levels) - 1, function(np.zeros((1, 1), np.float32)).shape[1]
    cuts = float_cuts(lambda probe: np.searchsorted(levels, function(probe), "right") - 1, shape)
    return x.then(ops.Threshold(cuts.T, levels))


def _rounded(x: Value, scale: Array, zero: int, lo: int, hi: int) -> Operand:
    codes = x.then(ops.Affine(1 / scale), ops.Round(lo - zero, hi - zero))
    return _scaled(codes, scale, np.zeros(1))


def _scaled(codes: Value, scale: Array, offset: Array) -> Operand:
    """Only one positive scale for all channels can be taken out of a layer's sum."""
    if (scale == scale[0]).all() and (offset == offset[0]).all() and scale[0] > 0:
        return Coded(codes, float(scale[0]), float(offset[0]))
    return codes.then(ops.Decode(), ops.Affine(scale, offset))


def _stepped(stored: Array, scale: Array, zero: Array, levels: Array) -> Operand:
    steps = stored - zero
    unit = 0.5 if (zero % 1).any() else 1
    levels = np.unique((levels[:, None] - np.unique(zero)) / unit)
    if len(levels) > MAX_LEVELS:  # the filters' zero points differ
        levels = np.unique(steps / unit)
    if (levels % 1).any() or not 2 <= len(levels) <= MAX_LEVELS:
        return (steps * scale).astype(np.float32)
    return Stepped(
        steps / unit, np.broadcast_to(scale * unit, steps.shape), levels.astype(np.int32)
    )
