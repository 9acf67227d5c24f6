"""Pooling, reductions and upsampling."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from qcompile.frontend.torch.geometry import per_axis
from qcompile.frontend.torch.value import Value, converts, supported
from qcompile.ir import Node, Window, ops
from qcompile.ir.window import NO_PADDING


@converts("max_pool1d", "max_pool2d")
def max_pool(
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    window = _window(input, kernel_size, stride, padding, dilation)
    return ops.MaxPool(rounded_up(window, input) if ceil_mode else window)(input.node)


@converts("avg_pool1d", "avg_pool2d")
def avg_pool(
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    supported(divisor_override is None, "divisor_override")
    window = _window(input, kernel_size, stride, padding, 1)
    counted = window.padding if count_include_pad else NO_PADDING
    return ops.AvgPool(rounded_up(window, input) if ceil_mode else window, counted)(input.node)


@converts("adaptive_avg_pool1d", "adaptive_avg_pool2d")
def adaptive_avg_pool(input: Value, output_size: Any, mean: bool = True) -> Node:
    wanted, present = per_axis(output_size, input.rank - 2), input.node.type.shape[:2]
    size = (wanted[0] or present[0], wanted[1] or present[1])
    return input.node if size == present else ops.AdaptivePool(size, mean)(input.node)


@converts("adaptive_max_pool1d", "adaptive_max_pool2d")
def adaptive_max_pool(input: Value, output_size: Any, return_indices: bool = False) -> Node:
    return adaptive_avg_pool(input, output_size, mean=False)


@converts("mean")
def mean(input: Value, dim: Any = None, keepdim: bool = False, axis: Any = None) -> Node:
    axes = _axes(input, dim if axis is None else axis)
    node = _reduce_pixels(input, axes, mean=True)
    if 2 in axes:
        channels = node.type.channels
        node = ops.Conv(np.full((1, 1, 1, channels), 1 / channels, np.float32))(node)
    return node


@converts("sum")
def total(input: Value, dim: Any = None, keepdim: bool = False) -> Node:
    count = prod(input.node.type.shape[axis] for axis in _axes(input, dim))
    return ops.Affine(count)(mean(input, dim))


@converts("amax")
def amax(input: Value, dim: Any = None, keepdim: bool = False) -> Node:
    axes = _axes(input, dim)
    supported(2 not in axes, "a maximum across channels")
    return _reduce_pixels(input, axes, mean=False)


@converts("interpolate")
def interpolate(
    input: Value, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Node:
    supported(mode.startswith("nearest"), f"{mode} interpolation")
    # Resizing the pixels' own numbers gives PyTorch's rounding, whatever the scale.
    numbers = torch.arange(prod(input.shape[1:]), dtype=torch.float32).view(1, 1, *input.shape[1:])
    picked = functional.interpolate(numbers, size, scale_factor, mode, **options).long()
    grid, width = picked.reshape(-1, picked.shape[-1]), input.shape[-1]
    rows, columns = (grid[:, 0] // width).tolist(), (grid[0] % width).tolist()
    return ops.Resize(tuple(rows), tuple(columns))(input.node)


def _window(x: Value, size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    dimensions = x.rank - 2
    supported(dimensions in (1, 2), f"pooling a tensor of {x.rank} dimensions")
    rows, columns = per_axis(padding, dimensions, missing=0)
    return Window(
        per_axis(size, dimensions),
        per_axis(stride or size, dimensions),
        ((rows, rows), (columns, columns)),
        per_axis(dilation, dimensions),
    )


def rounded_up(window: Window, x: Value) -> Window:
    """`ceil_mode`: one more window where inputs are left over, unless it starts in the padding."""

    def padding(axis: int) -> tuple[int, int]:
        before, after = window.padding[axis]
        length = x.node.type.shape[axis]
        extra = -(length + before + after - window.extent(axis)) % window.stride[axis]
        last_start = length + after + extra - window.extent(axis)
        return before, after + (extra if last_start < length else 0)

    return replace(window, padding=(padding(0), padding(1)))


def _axes(x: Value, dim: Any) -> set[int]:
    supported(dim is not None, "a reduction across the batch")
    return {x.ir_axis(d) for d in np.atleast_1d(dim).tolist()}


def _reduce_pixels(x: Value, axes: set[int], mean: bool) -> Node:
    height, width, _ = x.node.type.shape
    size = (1 if 0 in axes else height, 1 if 1 in axes else width)
    return x.node if size == (height, width) else ops.AdaptivePool(size, mean)(x.node)
