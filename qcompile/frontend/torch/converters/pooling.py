"""Pooling and resizing."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from qcompile.frontend.decompositions.resampling import resample, taps_of
from qcompile.frontend.torch.geometry import per_axis
from qcompile.frontend.torch.value import Value, converts, supported
from qcompile.ir import Array, Node, Window, ops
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
    supported(not return_indices, "returning a pool's indices")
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


@converts("interpolate")
def interpolate(
    input: Value, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Node:
    supported(input.rank in (3, 4), f"resizing a tensor of {input.rank} dimensions")
    height, width, _ = input.node.type.shape
    mode = "bilinear" if mode == "linear" else mode

    def matrix(length: int, axis: int) -> Array:
        """Resizing an identity gives PyTorch's own weights and rounding, whatever the options."""
        identity = torch.eye(length).view(1, length, 1, length).repeat(1, 1, 2, 1)
        wanted = per_axis(scale_factor if size is None else size, input.rank - 2)[axis]
        target: Any = (
            {"scale_factor": (1.0, float(wanted))} if size is None else {"size": (2, wanted)}
        )
        return functional.interpolate(identity, mode=mode, **target, **options)[0, :, 0].T.numpy()

    rows, columns = matrix(height, 0), matrix(width, 1)
    if mode.startswith("nearest"):
        return ops.Resize(*(tuple(m.argmax(axis=1).tolist()) for m in (rows, columns)))(input.node)
    return resample(input.node, taps_of(rows), taps_of(columns))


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
