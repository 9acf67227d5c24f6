"""QONNX's quantizers and FINN's thresholds."""

from collections.abc import Callable

import numpy as np

from qcompile.errors import look_up
from qcompile.frontend.onnx.call import Call, converts
from qcompile.frontend.onnx.converters.staircases import (
    by_channel,
    divided,
    scaled,
    staircase,
    stepped,
)
from qcompile.frontend.onnx.pointwise import pointwise
from qcompile.frontend.onnx.tensors import Operand, constant, real, varies
from qcompile.frontend.torch.value import supported
from qcompile.ir import Array, ops
from qcompile.ir.types import MAX_LEVELS

OPS = {"BipolarQuant", "Quant", "IntQuant", "MultiThreshold", "Trunc"}
DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas", "finn", "")
MOST_COMPARED_LEVELS = 4  # beyond this, rounding is cheaper than comparing

Rounding = Callable[[Array], Array]
ROUNDING: dict[str, Rounding] = {
    "ROUND": np.rint,
    "HALF_EVEN": np.rint,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "UP": lambda x: np.sign(x) * np.ceil(np.abs(x)),
    "DOWN": np.trunc,
    "HALF_UP": lambda x: np.sign(x) * np.floor(np.abs(x) + np.float32(0.5)),
    "HALF_DOWN": lambda x: np.sign(x) * np.ceil(np.abs(x) - np.float32(0.5)),
}


def _bipolar(x: Array) -> Array:
    return np.where(x >= 0, 1, -1)


@converts("BipolarQuant", domains=DOMAINS)
@pointwise
def bipolar_quant(call: Call, x: Operand, scale: Operand) -> Operand:
    if not varies(x):
        return stepped(_bipolar(constant(x)), constant(scale), np.zeros(1), np.array([-1, 1]))
    return scaled(staircase(real(x), _bipolar, (-1, 1)), by_channel(scale, x), np.zeros(1))


@converts("Quant", "IntQuant", domains=DOMAINS)
@pointwise
def int_quant(call: Call, x: Operand, scale: Operand, zero: Operand, width: Operand) -> Operand:
    bits, rounding = _bits(width), _rounding(call, "ROUND")
    lo, hi = _bounds(call, bits)
    is_bipolar = bits == 1 and call.get("signed", 1)
    levels = range(-1, 2, 2) if is_bipolar else _levels(lo, hi, rounding)

    def integers(values: Array, scale: Array, zero: Array) -> Array:
        with np.errstate(over="ignore"):
            steps = values / scale + zero
        return _bipolar(steps) if is_bipolar else rounding(steps.clip(lo, hi))

    if not varies(x):
        scale, zero = constant(scale), constant(zero)
        rounded = integers(constant(x), scale, zero)
        if bits > 8:
            return np.asarray((rounded - zero) * scale, np.float32)
        return stepped(rounded, scale, zero, np.array(levels))

    value, scales, zeros = real(x), by_channel(scale, x), by_channel(zero, x)
    supported((scales > 0).all(), "a scale that is not positive")
    if bits > 8:  # too many levels for codes, so it stays in floats
        supported(rounding is np.rint, f"this rounding mode at {bits:g} bits")
        steps = divided(value, scales).then(ops.Affine(shift=zeros), ops.Clip(lo, hi))
        return steps.then(ops.Nearest(), ops.Affine(shift=-zeros), ops.Affine(scales))
    if len(levels) <= MOST_COMPARED_LEVELS or rounding is not np.rint or (zeros % 1).any():
        codes = staircase(value, lambda probe: integers(probe, scales, zeros), tuple(levels))
        return scaled(codes, scales, -zeros * scales)
    steps = divided(value, scales)
    if not zeros.any():
        return scaled(steps.then(ops.Round(levels[0], levels[-1])), scales, zeros)
    steps = steps.then(ops.Affine(shift=zeros))  # which rounds away the last bits, as the file does
    if zeros.size > 1:
        return scaled(steps.then(ops.Round(levels[0], levels[-1])), scales, -zeros * scales)
    # A layer pads with the level 0, so the zero point has to leave the levels.
    centred = steps.then(ops.Nearest(), ops.Affine(shift=-zeros))
    codes = centred.then(ops.Round(levels[0] - int(zeros[0]), levels[-1] - int(zeros[0])))
    return scaled(codes, scales, np.zeros(1))


@converts("Trunc", domains=DOMAINS)
@pointwise
def truncate(call: Call, x: Operand, scale: Operand, zero: Operand, *rest: Operand) -> Operand:
    """Drops an integer's low bits. The op's second version has an output scale, and clips."""
    value, scales, zeros = real(x), by_channel(scale, x), by_channel(zero, x)
    supported((scales > 0).all(), "a scale that is not positive")
    rounding = _rounding(call, "FLOOR")
    if len(rest) == 2:  # with no bounds on the result, it stays in floats
        to_integer = ops.Floor() if rounding is np.floor else ops.Nearest()
        supported(rounding in (np.floor, np.rint), "this rounding mode in Trunc's first version")
        steps = divided(value, scales).then(ops.Affine(shift=zeros), ops.Nearest())
        steps = steps.then(ops.Affine(2 ** (_bits(rest[1]) - _bits(rest[0]))), to_integer)
        return steps.then(ops.Affine(shift=-zeros), ops.Affine(scales))

    output_scales, (lo, hi) = by_channel(rest[1], x), _bounds(call, _bits(rest[2]))
    divisor, levels = 2 ** np.rint(np.log2(output_scales / scales)), _levels(lo, hi, rounding)
    supported(_bits(rest[2]) <= 8, f"truncating to over {MAX_LEVELS} levels")

    def integers(probe: Array) -> Array:
        with np.errstate(over="ignore"):
            return rounding((np.rint(probe / scales + zeros) / divisor).clip(lo, hi))

    codes = staircase(value, integers, tuple(levels))
    return scaled(codes, output_scales, -zeros / divisor * output_scales)


@converts("MultiThreshold", domains=DOMAINS)
def multi_threshold(call: Call, x: Operand, thresholds: Operand) -> Operand:
    value, cuts = real(x), np.sort(constant(thresholds).astype(np.float32), axis=1)
    layout = call.get("data_layout") or ("NWC" if value.rank == 3 else "NC")
    supported(
        layout.find("C") == 1 or len(cuts) == 1 or value.rank == 2,
        f"thresholds by channel in the layout {layout}",
    )
    codes = value.then(ops.Threshold(cuts, tuple(range(cuts.shape[1] + 1))))
    scale, shift = call.get("out_scale", 1.0), call.get("out_bias", 0.0)
    return scaled(codes, np.array([scale]), np.array([shift]))


def _bits(width: Operand) -> float:
    """A learned width need not be whole."""
    distinct = np.unique(constant(width))
    supported(len(distinct) == 1, "a width that differs between channels")
    supported(1 <= distinct[0] <= 64, f"a width of {distinct[0]:g} bits")
    return float(distinct[0])


def _rounding(call: Call, default: str) -> Rounding:
    return look_up("rounding mode", call.get("rounding_mode", default).upper(), ROUNDING)


def _bounds(call: Call, bits: float) -> tuple[float, float]:
    narrow = call.get("narrow", 0)
    if call.get("signed", 1):
        return narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1
    return 0.0, 2**bits - 1 - narrow


def _levels(lo: float, hi: float, rounding: Rounding) -> range:
    first, last = rounding(np.array([lo, hi], np.float32))
    return range(int(first), int(last) + 1)
