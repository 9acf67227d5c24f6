"""Ops that pick and reorder elements."""

import numpy as np

from qcompile.ir import Array, Node, ops
from qcompile.ir.types import channels_last_shape, to_channels_last


def gather(x: Node, numbers: Array) -> Node:
    """The tensor whose elements are those of `x` that `numbers` lists.

    `numbers` has one sample's shape, and counts the elements of `x`, in PyTorch's axis order.
    Only an irregular choice costs a table with an index for every element.
    """
    height, width, channels = x.type.shape
    shape = channels_last_shape(numbers.shape)
    if np.array_equal(numbers.ravel(), np.arange(height * width * channels)):
        return x if shape == x.type.shape else ops.Reshape(shape)(x)

    wanted = to_channels_last(numbers[None])[0]
    channel, pixel = np.divmod(wanted, height * width)
    rows, columns, picked = pixel[:, 0, 0] // width, pixel[0, :, 0] % width, channel[0, 0]
    if (channel == picked).all() and (columns[:, None] + rows * width == pixel.T).all():
        return select(x, rows, columns, picked)
    if regular := ops.Rearrange.matching(pixel * channels + channel, x.type.shape):
        return regular(x)
    flat = ops.Reshape((1, 1, height * width * channels))(x)
    return ops.Reshape(shape)(ops.Take(numbers.ravel().astype(np.int32))(flat))


def select(x: Node, rows: Array, columns: Array, channels: Array) -> Node:
    """The listed rows, columns and channels."""
    height, width, depth = x.type.shape
    if not (np.array_equal(rows, range(height)) and np.array_equal(columns, range(width))):
        x = ops.Resize(tuple(rows.tolist()), tuple(columns.tolist()))(x)
    return x if np.array_equal(channels, range(depth)) else ops.Take(channels.astype(np.int32))(x)


def swap_axes(x: Node, first: int, second: int) -> Node:
    if first == second:
        return x
    steps = (1, 0, 0), (0, 1, 0), (0, 0, 1)
    axes = [((length, step),) for length, step in zip(x.type.shape, steps, strict=True)]
    axes[first], axes[second] = axes[second], axes[first]
    return ops.Rearrange(axes[0], axes[1], axes[2])(x)
