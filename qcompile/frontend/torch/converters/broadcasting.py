"""Elementwise ops on operands that PyTorch broadcasts together."""

from collections.abc import Callable
from itertools import groupby
from math import prod

import numpy as np
import torch
from torch import Tensor

from qcompile.frontend.torch.value import Value, supported, to_array
from qcompile.ir import Array, Node, Op, ops
from qcompile.ir.types import to_channels_last

Operand = Value | Tensor | float


def mapped(x: Value, function: Callable[[Node], Node]) -> Value:
    """For a `function` that treats every element alike."""
    return Value(function(x.stored), x.shape, x.order)


def with_constant(x: Operand, constant: Operand, make: Callable[[Array], Op]) -> Value | None:
    """`make(values)` applied to `x`, if `constant` has one value, or one a stored channel."""
    if not isinstance(x, Value) or isinstance(constant, Value):
        return None
    values = _one_sample(constant, [x])
    stored = values.transpose(np.argsort(x.order)) if x.order else values
    if prod(stored.shape[1:]) > 1 or stored.size not in (1, x.stored.type.channels):
        return None
    return mapped(x, make(stored.ravel()))


def combined(function: Callable[..., Node], *operands: Operand) -> Value:
    """`function` of a node for each operand. The result is stored as the largest operand is."""
    values = [x for x in operands if isinstance(x, Value)]
    supported(len({x.rank for x in values}) == 1, "broadcasting between tensors of different ranks")
    largest = max(values, key=lambda x: (prod(x.shape), x.has_features_last, x.has_pixels_in_order))
    axes = np.argsort(largest.order).tolist() or list(range(len(largest.shape)))
    aligned = [
        x.permuted([0, *(axis + 1 for axis in axes)])
        if isinstance(x, Value)
        else _one_sample(x, values).transpose(axes)
        for x in operands
    ]
    shapes = _at_most_three_axes([x.shape for x in aligned])
    nodes = [
        x.reshaped(shape).node if isinstance(x, Value) else constant_node(x.reshape(shape))
        for x, shape in zip(aligned, shapes, strict=True)
    ]
    shape = np.broadcast_shapes(*(x.shape for x in aligned))
    return Value(function(*nodes), ()).reshaped(shape).like(largest)


def constant_node(sample: Array) -> Node:
    return ops.Constant(np.ascontiguousarray(to_channels_last(sample[None])[0]))()


def without_batch(constant: Tensor | float, rank: int) -> Array:
    """A constant that meets tensors of `rank` dimensions, as one sample."""
    values = to_array(torch.as_tensor(constant))
    supported(values.ndim <= rank, "moving the batch out of the first dimension")
    values = values.reshape((1,) * (rank - values.ndim) + values.shape)
    supported(_repeats(values, 0), "a constant that differs between samples")
    return np.asarray(values[0])


def _one_sample(constant: Tensor | float, others: list[Value]) -> Array:
    """Without what broadcasting would repeat anyway, such as the work of `expand_as`."""
    values = without_batch(constant, others[0].rank)
    for axis, length in enumerate(values.shape):
        if any(x.shape[axis] == length for x in others) and _repeats(values, axis):
            values = values.take([0], axis)
    return values


def _repeats(values: Array, axis: int) -> bool:
    first = np.broadcast_to(values.take([0], axis), values.shape)
    return np.array_equal(values, first, equal_nan=True)


def _at_most_three_axes(shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The IR has three. Neighbouring axes that broadcast alike can be one."""
    if len(shapes[0]) <= 3 or len({shape[1:-1] for shape in shapes if prod(shape[1:-1]) > 1}) < 2:
        return shapes
    axes = [lengths for lengths in zip(*shapes, strict=True) if max(lengths) > 1]
    runs = [list(run) for _, run in groupby(axes, lambda lengths: [n == 1 for n in lengths])]
    supported(len(runs) <= 3, "this broadcasting in over four dimensions")
    return [tuple(prod(axis[n] for axis in run) for run in runs) for n in range(len(shapes))]
