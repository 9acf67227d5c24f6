"""Sums and extremes along axes, and the normalisations that are made of them.

A reduced axis stays, with length 1, so the result broadcasts against the input.
"""

from collections.abc import Collection
from math import inf, prod

import numpy as np

from qcompile.frontend.decompositions.functions import (
    absolute,
    negate,
    power,
    reciprocal,
    subtract,
)
from qcompile.frontend.decompositions.movement import swap_axes
from qcompile.ir import Node, ops
from qcompile.ir.types import require

CHANNELS, PIXELS = 2, (0, 1)
Axes = Collection[int]


def mean(x: Node, axes: Axes) -> Node:
    pooled = _pool(x, axes, averages=True)
    if CHANNELS not in axes or x.type.channels == 1:
        return pooled
    return ops.Affine(1 / x.type.channels)(ops.SumChannels()(pooled))


def total(x: Node, axes: Axes) -> Node:
    return ops.Affine(prod(x.type.shape[axis] for axis in axes))(mean(x, axes))


def largest(x: Node, axes: Axes) -> Node:
    pooled = _pool(x, axes, averages=False)
    return ops.TopK()(pooled) if CHANNELS in axes and x.type.channels > 1 else pooled


def smallest(x: Node, axes: Axes) -> Node:
    return negate(largest(negate(x), axes))


def norm(x: Node, axes: Axes, order: float = 2) -> Node:
    require(order > 0, f"a norm of order {order} is not supported")
    if order == inf:
        return largest(absolute(x), axes)
    return power(total(power(x if order == 2 else absolute(x), order), axes), 1 / order)


def top_k(x: Node, axis: int, count: int, descending: bool = True) -> tuple[Node, Node]:
    """The `count` first values along `axis` once sorted, and their indices as floats."""
    keys = swap_axes(x if descending else negate(x), axis, CHANNELS)
    values, indices = (
        swap_axes(ops.TopK(count, indices)(keys), axis, CHANNELS) for indices in (False, True)
    )
    return values if descending else negate(values), indices


def softmax(x: Node, axes: Axes, log: bool = False) -> Node:
    if set(axes) == {CHANNELS}:
        return ops.Softmax(log)(x)
    shifted = subtract(x, largest(x, axes))
    powers = ops.Exp()(shifted)
    sums = total(powers, axes)
    return subtract(shifted, ops.Log()(sums)) if log else ops.Divide()(powers, sums)


def normalize(x: Node, axes: Axes, order: float = 2, epsilon: float = 1e-12) -> Node:
    """`x` over its norm, or over `epsilon` if that is larger."""
    return ops.Divide()(x, ops.Clip(epsilon)(norm(x, axes, order)))


def standardize(x: Node, axes: Axes, epsilon: float) -> Node:
    """To mean 0 and variance 1: layer norm, or over `PIXELS` instance norm, before its affine."""
    if CHANNELS in axes and all(x.type.shape[axis] == 1 for axis in set(axes) - {CHANNELS}):
        return ops.Standardize(epsilon)(x)
    centred = subtract(x, mean(x, axes))
    return _over_deviation(centred, mean(power(centred, 2), axes), epsilon)


def rms_norm(x: Node, axes: Axes, epsilon: float) -> Node:
    return _over_deviation(x, mean(power(x, 2), axes), epsilon)


def group_norm(x: Node, groups: int, epsilon: float) -> Node:
    """Standardizes each group of consecutive channels over all its pixels."""
    size, spare = divmod(x.type.channels, groups)
    require(not spare, f"{x.type.channels} channels do not divide into {groups} groups")
    if 1 in (groups, size):
        return standardize(x, PIXELS if size == 1 else (*PIXELS, CHANNELS), epsilon)

    def group_mean(values: Node) -> Node:
        """Each group's mean, repeated for each of its channels."""
        by_channel = mean(values, PIXELS)
        group_a_column = ops.Rearrange((), ((groups, (0, 0, size)),), ((size, (0, 0, 1)),))
        repeated = ops.Rearrange((), (), ((groups, (0, 1, 0)), (size, (0, 0, 0))))
        return repeated(mean(group_a_column(by_channel), [CHANNELS]))

    centred = subtract(x, group_mean(x))
    return _over_deviation(centred, group_mean(power(centred, 2)), epsilon)


def local_response_norm(
    x: Node, reach: tuple[int, int], alpha: float, beta: float, bias: float
) -> Node:
    """AlexNet's. Its window takes `reach` channels before and after each one."""
    size, channels = sum(reach) + 1, np.arange(x.type.channels, dtype=np.int32)
    squares = ops.Pad(((0, 0), (0, 0), reach))(power(x, 2))
    sums = ops.Take(channels)(squares)
    for offset in range(1, size):
        sums = ops.Add()(sums, ops.Take(channels + offset)(squares))
    return ops.Divide()(x, power(ops.Affine(alpha / size, bias)(sums), beta))


def _over_deviation(x: Node, variance: Node, epsilon: float) -> Node:
    return ops.Multiply()(x, reciprocal(ops.Sqrt()(ops.Affine(shift=epsilon)(variance))))


def _pool(x: Node, axes: Axes, averages: bool) -> Node:
    height, width, _ = x.type.shape
    size = (1 if 0 in axes else height, 1 if 1 in axes else width)
    return x if size == (height, width) else ops.AdaptivePool(size, averages)(x)
