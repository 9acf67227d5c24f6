"""Resizing with a filter, and transposed convolution."""

import numpy as np

from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Codebook, Node, Window, ops
from qcompile.ir.types import require

Taps = tuple[Array, Array]
"""For each output along an axis, the inputs that it sums and their weights: [outputs, taps]."""


def taps_of(matrix: Array) -> Taps:
    """From a matrix [outputs, inputs]. Resizing an identity matrix gives a library's own."""
    count = max(1, np.count_nonzero(matrix, axis=1).max())
    indices = np.argsort(matrix == 0, axis=1, kind="stable")[:, :count]
    weights = np.take_along_axis(matrix, indices, axis=1)
    return np.where(weights == 0, indices[:, :1], indices), weights


def resample(x: Node, rows: Taps | None = None, columns: Taps | None = None) -> Node:
    """An axis without taps stays as it is."""
    tables = []
    for taps, length in zip((rows, columns), x.type.shape, strict=False):
        indices, weights = taps or (np.arange(length)[:, None], np.ones((length, 1)))
        tables += [indices.astype(np.int32), weights.astype(np.float32)]
    return ops.Resample(*tables)(x)


def transposed_convolution(
    x: Node,
    filters: Array | Codebook,
    window: Window,
    groups: int = 1,
    output_padding: tuple[int, int] = (0, 0),
    name: str = "",
) -> Node:
    """A plain convolution followed by depth-to-space, so it takes any kernel that those do.

    `filters` is [outputs, height, width, inputs per group], and not flipped. The window's padding
    is cut from the result's edges, and `output_padding` is added after its last row and column.

    With a stride s, the outputs at s * q + p have the phase p. Those of one phase are a
    convolution of the input with every s-th weight, so each phase gets filters of its own.
    """
    (row_stride, column_stride), size = window.stride, filters.shape[0] // groups
    kept, padding = [], []
    for axis, stride in enumerate(window.stride):
        length, (before, after) = x.type.shape[axis], window.padding[axis]
        stop = (length - 1) * stride + window.extent(axis) + output_padding[axis] - after
        require(before < stop, f"the padding of {window} leaves no output")
        reach = ceil_div(window.extent(axis), stride) - 1
        skipped = min(before // stride, reach)  # whole strides that need not be computed
        padding.append((reach - skipped, max(0, ceil_div(stop, stride) - length)))
        kept.append(tuple(range(before - skipped * stride, stop - skipped * stride)))

    by_phase = _filters_by_phase(filters, window, groups)
    plain = Window((by_phase.shape[1], by_phase.shape[2]), padding=(padding[0], padding[1]))
    y = ops.Conv(by_phase, plain, groups)(x, name=name)
    if window.stride != (1, 1):
        y = ops.Rearrange(
            ((y.type.shape[0], (1, 0, 0)), (row_stride, (0, 0, column_stride * size))),
            ((y.type.shape[1], (0, 1, 0)), (column_stride, (0, 0, size))),
            ((groups, (0, 0, row_stride * column_stride * size)), (size, (0, 0, 1))),
        )(y)
    return y if tuple(map(len, kept)) == y.type.shape[:2] else ops.Resize(kept[0], kept[1])(y)


def filters_of_transposed(weight: Array, groups: int) -> Array:
    """From PyTorch's and ONNX's [inputs, outputs per group, height, width] to the IR's order."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).transpose(0, 2, 3, 4, 1)
    return grouped.reshape(-1, *grouped.shape[2:])


def _filters_by_phase(filters: Array | Codebook, window: Window, groups: int) -> Array | Codebook:
    """Ordered by group, row phase, column phase and output. Missing taps are zero."""
    values = filters.values if isinstance(filters, Codebook) else filters
    (row_stride, column_stride), (outputs, *_, inputs) = window.stride, values.shape
    rows, columns = (ceil_div(window.extent(axis), window.stride[axis]) for axis in (0, 1))
    spread = np.zeros((outputs, rows * row_stride, columns * column_stride, inputs), values.dtype)
    row_taps, column_taps = (slice(0, window.extent(a), window.dilation[a]) for a in (0, 1))
    spread[:, row_taps, column_taps] = values
    split = spread.reshape(groups, -1, rows, row_stride, columns, column_stride, inputs)
    flipped = split[:, :, ::-1, :, ::-1].transpose(0, 3, 5, 1, 2, 4, 6)
    by_phase = np.ascontiguousarray(flipped.reshape(-1, rows, columns, inputs))
    if not isinstance(filters, Codebook):
        return by_phase

    levels = filters.levels
    if spread.size > values.size and not (levels == 0).any(axis=1).all():
        levels = np.sort(np.pad(levels, [(0, 0), (0, 1)]))
    if len(levels) > 1:
        by_group = levels.reshape(groups, 1, -1, levels.shape[1])
        levels = by_group.repeat(row_stride * column_stride, 1).reshape(len(by_phase), -1)
    return Codebook.of(by_phase, levels)
