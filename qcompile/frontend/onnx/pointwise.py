"""Ops that work element by element: broadcasting, and applying them beneath a `View`."""

from collections.abc import Callable
from functools import wraps
from math import prod
from typing import Any

import numpy as np

from qcompile.frontend.onnx.call import Call
from qcompile.frontend.onnx.tensors import (
    Operand,
    ShapeMismatch,
    View,
    as_view,
    constant,
    lacks_batch,
    numbered,
    real,
    rearranged,
    varies,
    viewed,
    whole_shape,
    with_batch,
    without_batch,
)
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, Node, ops
from qcompile.ir.types import to_channels_last


def pointwise(converter: Callable[..., Operand]) -> Callable[..., Operand]:
    """For a converter whose inputs broadcast: it runs on the sources of views where it can.

    The op then stays next to the layer before it, whose kernel absorbs it.
    """

    @wraps(converter)
    def beneath_views(call: Call, *inputs: Any) -> Operand:
        views = [x for x in inputs if isinstance(x, View)]
        if not views:
            return converter(call, *inputs)
        widest = max(views, key=lambda view: view.numbers.size)
        is_slice = widest.numbers.size < prod(widest.source_shape)
        sources = [None if x is None else _beneath(widest, x) for x in inputs]
        if (is_slice and widest.keeps_batch) or any(x is NotImplemented for x in sources):
            return on_settled(call, *inputs)
        return viewed(converter(call, *sources), widest.numbers, call.batch)

    def on_settled(call: Call, *inputs: Any) -> Operand:
        if not any(map(lacks_batch, inputs)):
            return converter(call, *map(_settled_if_possible, inputs))
        rank = max(len(whole_shape(x, 1)) for x in inputs if x is not None)
        return without_batch(on_settled(call, *(with_batch(x, rank) for x in inputs)))

    return beneath_views


def _settled_if_possible(x: Any) -> Any:
    return x.settled if isinstance(x, View) and x.keeps_batch else x


def _beneath(view: View, x: Operand) -> Any:
    """The operand that meets the source of `view` as `x` meets `view`, or `NotImplemented`."""
    if x is view:
        return view.source
    if not _broadcasts_to(whole_shape(x, view.batch), view.numbers.shape):
        return NotImplemented
    found = _other_source(view, as_view(x, view.batch)) if varies(x) else _by_channel(view, x)
    return _laid_out_as_source(view, x) if found is NotImplemented and view.is_tokens else found


def _other_source(view: View, other: View) -> Any:
    same_rank = len(other.source_shape) == len(view.source_shape)
    if not (same_rank and _broadcasts_to(other.source_shape, view.source_shape)):
        return NotImplemented
    met = np.broadcast_to(numbered(other.source_shape), view.source_shape).ravel()
    return other.source if (met[view.numbers] == other.numbers).all() else NotImplemented


def _by_channel(view: View, x: Operand) -> Any:
    values = constant(x)
    if values.size == 1:
        return values.reshape(())
    _, channels, *pixels = (*view.source_shape, 1)
    channel = view.numbers // prod(pixels) % channels
    by_channel = np.full(channels, values.flat[0])
    by_channel[channel] = values
    if not (by_channel[channel] == values).all():
        return NotImplemented
    return by_channel.reshape(-1, *[1] * (len(pixels) - 1))


def _laid_out_as_source(view: View, x: Operand) -> Any:
    """Such as a position embedding. Moving the tokens instead would make them the channels."""

    def lay_out(values: Array) -> Array:
        result = np.empty(view.numbers.size, values.dtype)
        result[view.numbers] = values
        return result.reshape(view.source_shape)

    if not varies(x):
        return lay_out(constant(x))
    other = as_view(x, view.batch)
    moved = View(other.source, lay_out(other.numbers), view.batch)
    return moved.settled if moved.keeps_batch else NotImplemented


def _broadcasts_to(shape: tuple[int, ...], wider: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(wider), strict=False)
    return len(shape) <= len(wider) and all(size in (1, wide) for size, wide in sizes)


def result_shape(call: Call, *operands: Operand) -> tuple[int, ...]:
    """One sample's shape once the operands are broadcast together."""
    shapes = [whole_shape(x, call.batch) for x in operands]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeMismatch(f"the shapes {' and '.join(map(str, shapes))} do not match") from None
    supported(shape[:1] == (call.batch,), "moving or mixing the batch")
    return shape[1:]


def combined(call: Call, function: Callable[..., Node], *operands: Operand) -> Value:
    """The result of IR ops on operands that ONNX broadcasts together."""
    shape = result_shape(call, *operands)
    return Value(function(*(_broadcastable(call, x, shape) for x in operands)), shape)


def per_channel(x: Operand, shape: tuple[int, ...]) -> Array | None:
    """A constant's value for each channel of a sample of `shape`, or one value for them all.

    It is None for anything else, such as a constant that differs between pixels.
    """
    if varies(x) or len(x.shape) > len(shape) + 1:
        return None
    values = one_sample(constant(x), len(shape) + 1)
    fits = prod(values.shape[1:]) == 1 and values.size in (1, *shape[:1])
    return values.ravel() if fits else None


def one_sample(values: Array, rank: int) -> Array:
    """A constant that meets tensors of `rank` axes, as float32 and without the batch's axis."""
    values = values.reshape((1,) * (rank - values.ndim) + values.shape).astype(np.float32)
    alike = all(np.array_equal(row, values[0], equal_nan=True) for row in values[1:])
    supported(alike, "a constant that differs between samples")
    return values[0]


def constant_node(sample: Array) -> Node:
    return ops.Constant(np.ascontiguousarray(to_channels_last(sample[None])[0]))()


def _broadcastable(call: Call, x: Operand, shape: tuple[int, ...]) -> Node:
    """The IR's rows stand for all the middle axes, so it broadcasts those only all together."""

    def spread(values: Array) -> Array:
        values = values.reshape((1,) * (len(shape) + 1 - values.ndim) + values.shape)
        if prod(values.shape[2:-1]) == 1:
            return values
        return np.broadcast_to(values, (*values.shape[:2], *shape[1:-1], values.shape[-1]))

    if not varies(x):
        return constant_node(one_sample(spread(constant(x)), len(shape) + 1))
    is_ready = len(x.shape) == len(shape) and (len(shape) <= 3 or x.shape[1:-1] == shape[1:-1])
    return real(x if is_ready else rearranged(x, call.batch, spread)).node
