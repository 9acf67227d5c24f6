"""Ops that work along some axes of a tensor, whichever axes of the IR those are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from qcompile.frontend.decompositions.reductions import CHANNELS, PIXELS
from qcompile.frontend.onnx.call import Call
from qcompile.frontend.onnx.tensors import (
    Coded,
    Operand,
    ShapeMismatch,
    View,
    as_view,
    real,
    viewed,
    whole_shape,
)
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, Node


def counted_from_start(axes: Sequence[int], rank: int) -> list[int]:
    if not all(-rank <= axis < rank for axis in axes):
        raise ShapeMismatch(f"a tensor of {rank} dimensions has no axes {list(axes)}")
    return sorted({axis % rank for axis in axes})


@dataclass(frozen=True)
class Lines:
    """A tensor as lines: sets of elements that differ only along `axes`, as a softmax's do."""

    view: View
    axes: list[int]
    numbers: Array  # [lines in a sample, length]: the first sample's, in the source's order
    order: Array  # for each line of the whole tensor, its place among all lines in that order

    @classmethod
    def of(cls, x: Operand, axes: list[int], batch: int) -> "Lines":
        view = as_view(x, batch)
        length = prod(view.numbers.shape[axis] for axis in axes)
        lines = np.moveaxis(view.numbers, axes, range(-len(axes), 0)).reshape(-1, length)
        supported(len(lines) % batch == 0, "working across the batch")
        ranked = np.argsort(lines[:, 0], kind="stable")
        by_sample = View(view.source, lines[ranked].reshape(batch, -1, length), batch)
        supported(by_sample.keeps_batch, "working across the batch")
        return cls(view, axes, by_sample.numbers[0], np.argsort(ranked))

    @property
    def are_pixels(self) -> bool:
        """True if each line is one pixel of the source, so that nothing has to move."""
        return self._is_source(self.numbers.T)

    @property
    def are_channels(self) -> bool:
        """True if each line is one whole channel of the source."""
        return self._is_source(self.numbers)

    def as_pixels(self) -> Value | Coded:
        """A tensor with a pixel for each line, whose elements are its channels."""
        if self.are_pixels:
            return self.view.source
        return View(self.view.source, self.numbers.T[None], 1).settled

    def from_pixels(self, result: Node) -> Operand:
        """Undoes `as_pixels`, for a result that may have another number of channels."""
        length, count = result.type.channels, len(self.numbers)
        pixels = self.view.source.shape[1:] if self.are_pixels else (count,)
        sample, line = np.divmod(self.order[:, None], count)
        numbers = (sample * length + np.arange(length)) * count + line
        return self._restored(Value(result, (length, *pixels)), numbers)

    def from_channels(self, result: Node) -> Operand:
        """For a result made from the source, when the lines are its channels."""
        length, (channels, *pixels) = result.type.pixels, self.view.source.shape
        shape = (channels, *(pixels if length > 1 else [1] * len(pixels)))
        return self._restored(Value(result, shape), self.order[:, None] * length + range(length))

    def _is_source(self, by_channel: Array) -> bool:
        shape = self.view.source.shape
        fits = shape[:1] == (len(by_channel),) and by_channel.size == prod(shape)
        return fits and bool((np.diff(by_channel.ravel()) == 1).all())

    def _restored(self, result: Value, lines: Array) -> Operand:
        shape, length = self.view.numbers.shape, lines.shape[1]
        others = [size for axis, size in enumerate(shape) if axis not in self.axes]
        sizes = [shape[axis] for axis in self.axes]
        if length != prod(sizes):
            sizes = [length, *[1] * (len(sizes) - 1)]
        numbers = np.moveaxis(lines.reshape(*others, *sizes), range(-len(sizes), 0), self.axes)
        return viewed(result, numbers.astype(np.int32), self.view.batch)


def along(
    call: Call,
    x: Operand,
    axes: Sequence[int],
    function: Callable[[Node, Sequence[int]], Node],
    one_axis: bool = False,
    as_channels: bool = False,
) -> Operand:
    """Apply IR ops that take IR axes. The result keeps those axes, though their sizes may change.

    With `one_axis`, `function` is given exactly one; with `as_channels`, that of the channels.
    """
    rank = len(whole_shape(x, call.batch))
    axes = counted_from_start(axes, rank)
    is_plain = 1 < rank <= 4 and 0 not in axes and not as_channels
    if isinstance(x, View) or not is_plain:
        lines = Lines.of(x, axes, call.batch)
        if lines.are_channels and not (one_axis or as_channels or lines.are_pixels):
            return lines.from_channels(function(real(lines.view.source).node, PIXELS))
        if lines.are_pixels or not (is_plain and lines.view.keeps_batch):
            return lines.from_pixels(function(real(lines.as_pixels()).node, [CHANNELS]))
    value = real(x)
    result = function(value.node, [value.ir_axis(axis) for axis in axes])
    return shaped_like(value, result)


def shaped_like(x: Operand, result: Node) -> Value:
    """`result` with as many axes as `x`, which has at most four."""
    supported(len(x.shape) <= 3, "this op on a tensor of more than four dimensions")
    height, width, channels = result.type.shape
    return Value(result, (channels, *(height, width)[3 - len(x.shape) :]))
