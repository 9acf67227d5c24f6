"""What the converters of quantizers share: making codes of activations, and levels of weights."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qcompile.frontend.onnx.pointwise import per_channel
from qcompile.frontend.onnx.tensors import Coded, Operand, Stepped
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, Int, Node, ops
from qcompile.ir.codebook import LARGEST_LEVEL
from qcompile.ir.cuts import float_cuts
from qcompile.ir.types import MAX_LEVELS


def by_channel(parameter: Operand, x: Operand) -> Array:
    values = per_channel(parameter, x.shape)
    supported(values is not None, "a quantizer that differs between pixels, or with the input,")
    assert values is not None
    return values


def staircase(x: Value, function: Callable[[Array], Array], levels: tuple[int, ...]) -> Value:
    """Codes for a rising `function` of [values, channels], with ties that fall as they do in it."""
    shape = len(levels) - 1, function(np.zeros((1, 1), np.float32)).shape[1]
    cuts = float_cuts(lambda probe: np.searchsorted(levels, function(probe), "right") - 1, shape)
    return x.then(ops.Threshold(cuts.T, levels))


def divided(x: Value, scale: Array) -> Value:
    """`x / scale`, for rounding. It multiplies by the reciprocal where no tie can tell.

    That is so for a power of two, and for a quantized layer's sum, which the file defines only to
    within the rounding of its floats.
    """
    is_exact = (np.abs(np.frexp(scale)[0]) == 0.5).all()
    if is_exact or _is_scaled_sum(x.node):
        return x.then(ops.Affine(1 / scale))
    return x.then(ops.DivideBy(scale))


def _is_scaled_sum(node: Node) -> bool:
    while isinstance(node.op, ops.Affine | ops.BatchNorm | ops.Clip | ops.Leaky):
        node = node.input
    return isinstance(node.op, ops.Conv) and isinstance(node.type.element, Int)


def scaled(codes: Value, scale: Array, offset: Array) -> Operand:
    """Only one positive scale for all channels can be taken out of a layer's sum."""
    if (scale == scale[0]).all() and (offset == offset[0]).all() and scale[0] > 0:
        return Coded(codes, float(scale[0]), float(offset[0]))
    return codes.then(ops.Decode(), ops.Affine(scale, offset))


def clipped_codes(x: Coded, least: float, most: float) -> Coded | None:
    """`x` with fewer levels, if it was rounded and the bounds are two of its levels."""
    node = x.codes.node
    if not isinstance(node.op, ops.Round):
        return None
    ends = (np.array([least, most]) - x.offset) / x.scale
    lo, hi = ends.clip(node.op.lo, node.op.hi)
    if lo % 1 or hi % 1 or lo >= hi:
        return None
    return replace(x, codes=Value(ops.Round(int(lo), int(hi))(node.input), x.shape))


def stepped(stored: Array, scale: Array, zero: Array, levels: Array) -> Operand:
    """The weights `(stored - zero) * scale`, in floats if no codebook can hold their levels."""
    steps = stored - zero
    unit = 0.5 if (zero % 1).any() else 1
    levels = np.unique((levels[:, None] - np.unique(zero)) / unit)
    if len(levels) > MAX_LEVELS:  # the filters' zero points differ
        levels = np.unique(steps / unit)
    fits = 2 <= len(levels) <= MAX_LEVELS and np.abs(levels).max() <= LARGEST_LEVEL
    if (levels % 1).any() or not fits:
        return np.asarray(steps * scale, np.float32)
    return Stepped(
        np.asarray(steps / unit),
        np.broadcast_to(scale * unit, steps.shape),
        levels.astype(np.int32),
    )
