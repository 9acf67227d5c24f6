"""Convolutions and dense layers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from qcompile.frontend.decompositions import resampling
from qcompile.frontend.onnx.axes import Lines, shaped_like
from qcompile.frontend.onnx.call import Call, converts
from qcompile.frontend.onnx.converters.windows import (
    sliding_window,
    stated_window,
    with_total_padding,
)
from qcompile.frontend.onnx.tensors import (
    Coded,
    Operand,
    ShapeMismatch,
    Stepped,
    View,
    constant,
    real,
    rearranged,
    settled,
    varies,
    whole_shape,
)
from qcompile.frontend.torch.geometry import per_axis
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, Codebook, Node, Window, ops

Convolve = Callable[[Node, Array | Codebook], Node]


@converts("Conv")
def conv(call: Call, x: Operand, weight: Operand, bias: Operand | None = None) -> Value:
    supported(not varies(weight), "a convolution whose weights depend on the input")
    window, groups = sliding_window(call, settled(x), weight.shape[2:]), call.get("group", 1)
    filters = _arranged(weight, lambda w: _as_images(w, window).transpose(0, 2, 3, 1))
    node = _layer(x, filters, lambda y, w: ops.Conv(w, window, groups)(y, name=call.name))
    return _with_bias(shaped_like(x, node), bias)


@converts("ConvTranspose")
def conv_transpose(call: Call, x: Operand, weight: Operand, bias: Operand | None = None) -> Value:
    supported(not varies(weight), "a convolution whose weights depend on the input")
    window, groups = stated_window(call, settled(x), weight.shape[2:]), call.get("group", 1)
    dimensions, mode = len(weight.shape) - 2, call.get("auto_pad", "NOTSET")
    lengths = np.array(per_axis(x.shape[1:], dimensions))
    extra = np.array(per_axis(call.get("output_padding", 0), dimensions, 0))
    if call.get("output_shape") or mode.startswith("SAME"):
        wanted = lengths * window.stride
        if call.get("output_shape"):
            wanted = np.array(per_axis(call.get("output_shape")[-dimensions:], dimensions))
        excess = (
            (lengths - 1) * window.stride + [window.extent(0), window.extent(1)] + extra - wanted
        )
        window = with_total_padding(window, excess.clip(0).tolist(), mode != "SAME_UPPER")
        extra -= excess.clip(None, 0)
    filters = _arranged(
        weight, lambda w: resampling.filters_of_transposed(_as_images(w, window), groups)
    )
    convolve = partial(
        resampling.transposed_convolution,
        window=window,
        groups=groups,
        output_padding=tuple(extra.tolist()),
        name=call.name,
    )
    return _with_bias(shaped_like(x, _layer(x, filters, convolve)), bias)


def dense(call: Call, x: Operand, weight: Operand, axis: int) -> Operand:
    """A layer along one axis, with weights [outputs, inputs]."""
    shape = whole_shape(x, call.batch)
    if shape[axis] != weight.shape[1]:
        raise ShapeMismatch(f"expected {weight.shape[1]} channels, got a tensor of shape {shape}")
    if len(shape) == 4 and not isinstance(x, View) and _averages(weight):
        taps = resampling.taps_of(constant(weight))
        node = resampling.resample(real(x).node, *((None, taps) if axis == -1 else (taps, None)))
        return shaped_like(x, node)
    lines = Lines.of(x, [axis % len(shape)], call.batch)
    filters = _arranged(weight, lambda w: w[:, None, None])
    node = _layer(lines.as_pixels(), filters, lambda y, w: ops.Conv(w)(y, name=call.name))
    return lines.from_pixels(node)


def _averages(matrix: Operand) -> bool:
    """True for the matrix of a pool or a resize, which is no layer."""
    if isinstance(matrix, Stepped):
        return False
    return bool((constant(matrix) >= 0).all() or np.allclose(constant(matrix).sum(1), 1, 0, 1e-4))


def moved_operand(call: Call, x: Operand, move: Callable[[Array], Array]) -> Operand:
    """For an activation or a weight, which keeps its levels."""
    return rearranged(x, call.batch, move) if varies(x) else _arranged(x, move)


def _as_images(weight: Array, window: Window) -> Array:
    return weight.reshape(*weight.shape[:2], *window.size)


def _arranged(weight: Operand, arrange: Callable[[Array], Array]) -> Stepped | Array:
    if isinstance(weight, Stepped):
        return Stepped(arrange(weight.integers), arrange(weight.scale), weight.levels)
    return np.ascontiguousarray(arrange(constant(weight)), np.float32)


def _with_bias(y: Value, bias: Operand | None) -> Value:
    return y if bias is None else y.then(ops.Affine(shift=constant(bias)))


def _layer(x: Operand, filters: Stepped | Array, convolve: Convolve) -> Node:
    """Sums integers where it can, and applies the scales of the weights and the input after."""
    x = settled(x)
    coded = x.without_offset() if isinstance(x, Coded) else None
    if not isinstance(filters, Stepped) or (filters.scale != filters.scale[:, :1, :1, :1]).any():
        return convolve(real(x).node, np.ascontiguousarray(constant(filters)))
    source = ops.Decode()(coded.codes.node) if coded else real(x).node
    sums = convolve(source, Codebook.of(filters.integers, filters.levels))
    return ops.Affine(filters.scale[:, 0, 0, 0] * (coded.scale if coded else 1))(sums)
