"""Convolutions, matrix products, BatchNorm and pools."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qcompile.frontend.onnx.tensors import (
    Call,
    Coded,
    Operand,
    Stepped,
    constant,
    converts,
    moved,
    real,
)
from qcompile.frontend.torch.converters import pooling
from qcompile.frontend.torch.geometry import per_axis
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, Codebook, Node, Window, ops
from qcompile.ir.window import NO_PADDING

LARGEST_PLAIN_INTEGER = 127


@converts("Conv")
def conv(call: Call, x: Operand, weight: Operand, bias: Operand | None = None) -> Value:
    window = _window(call, x, weight.shape[2:])
    node = _layer(
        call,
        x,
        _as_filters(weight, (*weight.shape[:2], *window.size)),
        window,
        call.get("group", 1),
    )
    result = _spatial(node, x)
    return result if bias is None else result.then(ops.Affine(shift=constant(bias)))


@converts("Gemm", "MatMul")
def gemm(call: Call, x: Operand, weight: Operand, bias: Operand | None = None) -> Value:
    supported(
        len(weight.shape) == 2 and real(x).rank == 2 and not call.get("transA"),
        "a product other than of a batch of vectors with a constant matrix",
    )
    filters = _as_filters(weight, (*weight.shape, 1, 1), (0 if call.get("transB") else 1))
    node = _layer(call, x, filters, Window(), 1)
    shift = 0 if bias is None else constant(bias) * call.get("beta", 1.0)
    return Value(ops.Affine(call.get("alpha", 1.0), shift)(node), (node.type.channels,))


def _as_filters(weight: Operand, shape: tuple[int, ...], output_axis: int = 0) -> Stepped | Array:
    def arranged(array: Array) -> Array:
        return np.ascontiguousarray(
            array.reshape(shape).transpose(output_axis, 2, 3, 1 - output_axis)
        )

    if isinstance(weight, Stepped):
        return Stepped(arranged(weight.integers), arranged(weight.scale), weight.levels)
    return arranged(constant(weight).astype(np.float32))


def _layer(call: Call, x: Operand, filters: Stepped | Array, window: Window, groups: int) -> Node:
    coded = x.without_offset() if isinstance(x, Coded) else None
    if coded and isinstance(filters, np.ndarray):
        filters = _if_integers(filters)
    if not isinstance(filters, Stepped) or (filters.scale != filters.scale[:, :1, :1, :1]).any():
        return ops.Conv(constant(filters), window, groups)(real(x).node, name=call.name)
    op = ops.Conv(Codebook.of(filters.integers, filters.levels), window, groups)
    source = ops.Decode()(coded.codes.node) if coded else real(x).node
    return ops.Affine(filters.scale[:, 0, 0, 0] * (coded.scale if coded else 1))(
        op(source, name=call.name)
    )


def _if_integers(filters: Array) -> Stepped | Array:
    """FINN leaves quantized weights as plain constants."""
    if (filters % 1).any() or np.abs(filters).max() > LARGEST_PLAIN_INTEGER or np.ptp(filters) == 0:
        return filters
    return Stepped(filters, np.ones_like(filters), np.unique(filters).astype(np.int32))


@converts("BatchNormalization")
def batch_norm(call: Call, x: Operand, *parameters: Operand) -> Value:
    supported(not call.get("training_mode"), "BatchNorm in training mode")
    weight, bias, mean, variance = map(constant, parameters)
    return real(x).then(ops.BatchNorm(mean, variance, weight, bias, call.get("epsilon", 1e-5)))


@converts("MaxPool")
def max_pool(call: Call, x: Operand) -> Operand:
    op = ops.MaxPool(_pool_window(call, x))
    return moved(x, lambda value: _spatial(op(value.node), value))


@converts("AveragePool")
def average_pool(call: Call, x: Operand) -> Value:
    stated = _window(call, x, call.get("kernel_shape")).padding
    op = ops.AvgPool(_pool_window(call, x), stated if call.get("count_include_pad") else NO_PADDING)
    return _spatial(op(real(x).node), x)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call, x: Operand) -> Value:
    node = ops.AdaptivePool((1, 1), mean="Average" in call.proto.op_type)(real(x).node)
    return Value(node, (x.shape[0], *[1] * len(x.shape[1:])))


@converts("ReduceMean", "ReduceMax", "ReduceSum")
def reduce(call: Call, x: Operand, axes: Operand | None = None) -> Value:
    value, listed = real(x), call.get("axes") if axes is None else constant(axes).tolist()
    if not listed and call.get("noop_with_empty_axes"):
        return value
    functions: dict[str, Callable[..., Node]] = {
        "Mean": pooling.mean,
        "Max": pooling.amax,
        "Sum": pooling.total,
    }
    function = functions[call.proto.op_type.removeprefix("Reduce")]
    node, reduced = function(value, listed or None), {axis % value.rank - 1 for axis in listed}
    kept = (
        1 if axis in reduced else size
        for axis, size in enumerate(value.shape)
        if call.get("keepdims", 1) or axis not in reduced
    )
    return Value(node, ()).reshaped(tuple(kept))


def _window(call: Call, x: Operand, kernel: tuple[int, ...]) -> Window:
    dimensions = len(kernel)
    supported(
        dimensions in (1, 2) and len(x.shape) == dimensions + 1,
        f"a window of {dimensions} dimensions",
    )
    size, stride, dilation = (
        per_axis(v, dimensions) for v in (kernel, call.get("strides", 1), call.get("dilations", 1))
    )
    window, mode = Window(size, stride, dilation=dilation), call.get("auto_pad", "NOTSET")
    pads = call.get("pads") if mode == "NOTSET" and call.get("pads") else [0] * 2 * dimensions
    before, after = (
        per_axis(side, dimensions, 0) for side in (pads[:dimensions], pads[dimensions:])
    )
    if mode.startswith("SAME"):
        lengths = per_axis(x.shape[1:], dimensions)
        totals = [
            max(0, (n - 1) // stride[a] * stride[a] + window.extent(a) - n)
            for a, n in enumerate(lengths)
        ]
        before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
    return replace(window, padding=((before[0], after[0]), (before[1], after[1])))


def _pool_window(call: Call, x: Operand) -> Window:
    window = _window(call, x, call.get("kernel_shape"))
    return pooling.rounded_up(window, real(x)) if call.get("ceil_mode") else window


def _spatial(node: Node, like: Operand) -> Value:
    height, width, channels = node.type.shape
    return Value(node, (channels, height, width) if len(like.shape) == 3 else (channels, width))
