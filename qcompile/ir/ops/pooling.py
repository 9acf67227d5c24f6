"""Ops that combine a rectangle of pixels into one, channel by channel."""

from bisect import bisect_left
from dataclasses import dataclass
from math import prod

import numpy as np

from qcompile.common.integers import ceil_div
from qcompile.ir.graph import Node, Op
from qcompile.ir.types import LONGEST_SIDE, Array, Code, Float, Int, TensorType, require
from qcompile.ir.window import NO_PADDING, Padding, Window


class Pooling(Op):
    """The maximum or the mean over the input rows and columns that `spans` lists.

    A mean of integers is rounded towards zero.
    """

    @property
    def averages(self) -> bool:
        return False

    @property
    def is_exact(self) -> bool:
        return not self.averages

    def spans(self, axis: int, length: int) -> list[range]:
        """For each output along `axis`, the inputs that it covers."""
        raise NotImplementedError

    def divisors(self, axis: int, length: int) -> list[int]:
        """For each output along `axis`, its factor of a mean's divisor."""
        return [len(span) for span in self.spans(axis, length)]

    def infer(self, x: TensorType) -> TensorType:
        x.expect(*([Float, Int] if self.averages else [Float, Int, Code]))
        rows, columns = self.spans(0, x.shape[0]), self.spans(1, x.shape[1])
        require(all(rows) and all(columns), "a window covers nothing but padding")
        element = x.element
        if self.averages and isinstance(element, Int):
            largest = self.most_inputs(x) * max(-element.lo, element.hi)
            require(largest < 2**31, "a window's sum may overflow")
            element = Int(min(element.lo, 0), max(element.hi, 0))  # padding may count
        return TensorType((len(rows), len(columns), x.channels), element)

    def most_inputs(self, x: TensorType) -> int:
        """How many pixels the largest window covers."""
        return prod(max(map(len, self.spans(axis, x.shape[axis]))) for axis in (0, 1))

    def evaluate(self, node: Node, x: Array) -> Array:
        height, width, _ = node.input.type.shape
        combine = np.add if self.averages else np.maximum
        x = np.stack([combine.reduce(x[:, span], axis=1) for span in self.spans(0, height)], 1)
        x = np.stack([combine.reduce(x[:, :, span], axis=2) for span in self.spans(1, width)], 2)
        if not self.averages:
            return x
        divisors = np.outer(self.divisors(0, height), self.divisors(1, width))
        if isinstance(node.type.element, Int):
            return (np.sign(x) * (np.abs(x) // divisors[..., None])).astype(np.int32)
        return x / divisors[..., None].astype(np.float32)


@dataclass(frozen=True, eq=False)
class _WindowPool(Pooling):
    window: Window

    def spans(self, axis: int, length: int) -> list[range]:
        return [_within(span, 0, length) for span in self.window.positions(axis, length)]


@dataclass(frozen=True, eq=False)
class MaxPool(_WindowPool):
    name = "maxpool"


@dataclass(frozen=True, eq=False)
class AvgPool(_WindowPool):
    """`counted` is how much of the window's padding adds to the divisor."""

    name = "avgpool"
    counted: Padding = NO_PADDING

    @property
    def averages(self) -> bool:
        return True

    def divisors(self, axis: int, length: int) -> list[int]:
        before, after = self.counted[axis]
        positions = self.window.positions(axis, length)
        return [len(_within(span, -before, length + after)) for span in positions]


@dataclass(frozen=True, eq=False)
class AdaptivePool(Pooling):
    """Divides the input among `size` outputs, as PyTorch does."""

    name = "adaptivepool"
    size: tuple[int, int]
    mean: bool = True

    @property
    def averages(self) -> bool:
        return self.mean

    def spans(self, axis: int, length: int) -> list[range]:
        count = self.size[axis]
        require(count <= LONGEST_SIDE, f"{count} outputs a side are too many")
        return [range(i * length // count, ceil_div((i + 1) * length, count)) for i in range(count)]


@dataclass(frozen=True, eq=False)
class Resize(Pooling):
    """The listed rows and columns: nearest upsampling, crops, and reflected padding."""

    name = "resize"
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    def spans(self, axis: int, length: int) -> list[range]:
        return [_within(range(i, i + 1), 0, length) for i in (self.rows, self.columns)[axis]]


def _within(span: range, start: int, stop: int) -> range:
    return span[bisect_left(span, start) : bisect_left(span, stop)]
