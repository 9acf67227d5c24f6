"""The forms that an ONNX tensor takes on its way into the IR.

One that depends on the input is a `Value`, a `Coded` or a `View`. A constant is an array or a
`Stepped`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from qcompile.errors import QCompileError
from qcompile.frontend.decompositions.movement import gather
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, Node, ops
from qcompile.ir.types import MOST_VALUES, channels_last_shape


class ShapeMismatch(QCompileError):
    """The file's own shapes do not fit together."""


@dataclass(frozen=True)
class Coded:
    """An activation that is `level * scale + offset`, kept so until a layer can use its levels."""

    codes: Value
    scale: float = 1.0
    offset: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def without_offset(self) -> "Coded | None":
        """The same values on other levels, if the offset is a whole number of half steps."""
        node, halves = self.codes.node, 2 * self.offset / self.scale
        if not self.offset:
            return self
        if not isinstance(node.op, ops.Threshold) or abs(halves - round(halves)) > 1e-6:
            return None
        levels = 2 * np.array(node.op.levels) + round(halves)
        unit = int(np.gcd.reduce(levels))
        op = replace(node.op, levels=tuple((levels // unit).tolist()))
        return Coded(Value(op(node.input), self.shape), self.scale * unit / 2)


@dataclass(frozen=True, eq=False)
class View:
    """Elements of `source` that ops have moved, though no IR op has moved them yet.

    A chain of moves so costs one op, or none if it ends where it began, and on the way it may
    pass through the batch axis.
    """

    source: Value | Coded
    numbers: Array  # in the whole tensor's shape: each element's index in the whole source
    batch: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape[1:]

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self.batch, *self.source.shape

    @cached_property
    def keeps_batch(self) -> bool:
        """True if the first axis is the batch, and every sample is moved alike."""
        if self.numbers.shape[:1] != (self.batch,):
            return False
        size, samples = prod(self.source.shape), self.numbers.reshape(self.batch, -1)
        alike = all(np.array_equal(row, samples[0] + n * size) for n, row in enumerate(samples))
        return alike and bool(samples[0].max() < size)

    @cached_property
    def is_tokens(self) -> bool:
        """True if it is all its source's pixels, each with its channels along the last axis."""
        channels, *pixels = self.source.shape or (1,)
        if self.numbers.size != prod(self.source_shape) or self.numbers.shape[-1:] != (channels,):
            return False
        is_whole = (np.diff(self.numbers) == prod(pixels)).all()
        firsts = self.numbers[..., 0]
        return bool(channels > 1 and is_whole and len(np.unique(firsts)) == firsts.size)

    @cached_property
    def settled(self) -> Value | Coded:
        supported(self.keeps_batch, "moving or mixing the batch")
        return moved(self.source, lambda x: Value(gather(x.node, self.numbers[0]), self.shape))


@dataclass(frozen=True)
class Stepped:
    """A constant that is `integers * scale`, each integer being one of `levels`."""

    integers: Array
    scale: Array  # of the same shape
    levels: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.integers.shape


Operand = Value | Coded | View | Stepped | Array


def varies(x: object) -> bool:
    """True if `x` depends on the model's input."""
    return isinstance(x, Value | Coded | View)


def whole_shape(x: Operand, batch: int) -> tuple[int, ...]:
    """The shape that ONNX sees, with the batch."""
    if isinstance(x, View):
        return x.numbers.shape
    return (batch, *x.shape) if varies(x) else x.shape


def settled(x: Operand) -> Value | Coded:
    supported(varies(x), "a constant where a tensor that depends on the input belongs")
    x = x.settled if isinstance(x, View) else x
    assert isinstance(x, Value | Coded)
    return x


def real(x: Operand) -> Value:
    """As floats in the IR."""
    x = settled(x)
    return x.codes.then(ops.Decode(), ops.Affine(x.scale, x.offset)) if isinstance(x, Coded) else x


def constant(x: Operand) -> Array:
    supported(not varies(x), "a parameter that depends on the input")
    return (x.integers * x.scale).astype(np.float32) if isinstance(x, Stepped) else np.asarray(x)


def mapped(x: Operand, function: Callable[[Node], Node]) -> Value:
    """The result of IR ops that keep the shape."""
    value = real(x)
    return Value(function(value.node), value.shape)


def moved(x: Operand, move: Callable[[Value], Value]) -> Value | Coded:
    """Apply what only picks or reorders elements, to the codes if there are any."""
    x = settled(x)
    if not isinstance(x, Coded):
        return move(x)
    x = x.without_offset() or x
    return replace(x, codes=move(x.codes))


def numbered(shape: tuple[int, ...]) -> Array:
    """A tensor that holds each element's own index."""
    supported(prod(shape) <= MOST_VALUES, f"moving a batch of over {MOST_VALUES:,} values")
    return np.arange(prod(shape), dtype=np.int32).reshape(shape)


def as_view(x: Operand, batch: int) -> View:
    return x if isinstance(x, View) else View(settled(x), numbered((batch, *x.shape)), batch)


def viewed(source: Operand, numbers: Array, batch: int) -> Operand:
    """The elements of `source` that `numbers` lists. It is no `View` if nothing has to move."""
    supported(numbers.size, "a tensor with no elements")
    if isinstance(source, View):
        return viewed(source.source, source.numbers.ravel()[numbers], batch)
    view = View(settled(source), np.asarray(numbers), batch)
    same_layout = channels_last_shape(view.shape) == channels_last_shape(source.shape)
    if same_layout and view.keeps_batch and (np.diff(numbers[0].ravel()) == 1).all():
        return view.settled
    return view


def rearranged(x: Operand, batch: int, move: Callable[[Array], Array]) -> Operand:
    """Apply a NumPy function that only picks and reorders elements."""
    view = as_view(x, batch)
    return viewed(view.source, move(view.numbers), batch)


def lacks_batch(x: object) -> bool:
    """True for a tensor whose batch of one has been reshaped away, as in a list of boxes."""
    return isinstance(x, View) and x.batch == 1 and not x.keeps_batch


def with_batch(x: Any, rank: int) -> Any:
    """A tensor of a batch of one, with axes in front so that one sample has `rank` axes."""
    if x is None:
        return None
    shape = whole_shape(x, 1)
    shape = (1,) * (1 + rank - len(shape)) + shape
    return rearranged(x, 1, lambda n: n.reshape(shape)) if varies(x) else constant(x).reshape(shape)


def without_batch(x: Operand) -> Operand:
    return rearranged(x, 1, lambda numbers: numbers[0])
