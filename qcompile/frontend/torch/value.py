"""A tensor on its way into the IR, and the registry of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.frontend.decompositions.movement import gather
from qcompile.ir import Array, Node, Op, ops
from qcompile.ir.types import channels_last_shape

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Value:
    """An IR node, and the shape that one sample of it has in PyTorch.

    A permutation moves nothing: it only changes `order`. The elements move if something asks for
    `node`, and not at all if a later permutation brings the axes back.
    """

    stored: Node
    shape: tuple[int, ...]
    order: tuple[int, ...] = ()
    """For each axis of `shape`, the axis of `stored` that it is. Empty if they are the same."""

    @cached_property
    def node(self) -> Node:
        """The tensor with PyTorch's dimension 1 as its channels."""
        if not self.order:
            return self.stored
        numbers = np.arange(prod(self.shape)).reshape(self.stored_shape).transpose(self.order)
        return gather(self.stored, numbers)

    @property
    def rank(self) -> int:
        """As PyTorch counts it, with the batch."""
        return len(self.shape) + 1

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in np.argsort(self.order)) or self.shape

    @property
    def has_features_last(self) -> bool:
        """True if its last dimension is the IR's channels, as it is after a `Linear`."""
        return self.order[-1:] == (0,)

    @property
    def has_pixels_in_order(self) -> bool:
        """True unless its rows and columns are stored the other way round."""
        axes = [axis for axis, n in zip(self.order, self.shape, strict=False) if axis and n > 1]
        return axes == sorted(axes)

    @property
    def unpermuted(self) -> "Value":
        return Value(self.stored, self.stored_shape)

    def permuted(self, dims: Sequence[int]) -> "Value":
        """As `Tensor.permute`. The batch stays first."""
        batch, *axes = (int(dim) % self.rank - 1 for dim in dims)
        supported(batch == -1, "moving the batch out of the first dimension")
        order = tuple(self.order[axis] if self.order else axis for axis in axes)
        shape = tuple(self.shape[axis] for axis in axes)
        return Value(self.stored, shape, () if list(order) == sorted(order) else order)

    def moved(self, source: int, destination: int) -> "Value":
        """As `Tensor.movedim`."""
        dims = list(range(self.rank))
        dims.insert(destination % self.rank, dims.pop(source))
        return self.permuted(dims)

    def like(self, other: "Value") -> "Value":
        """Permuted as `other` is; for a result that was computed from `other.unpermuted`."""
        return self.permuted([0, *(axis + 1 for axis in other.order)]) if other.order else self

    def with_channels_at(self, dim: int, function: Callable[["Value"], Node]) -> "Value":
        """For a `function` of each pixel's channels, which may change how many there are."""
        x = self.moved(dim, 1)
        stays = x.order[:1] == (0,) and x.has_pixels_in_order
        source = x.unpermuted if stays else Value(x.node, x.shape)
        node = function(source)
        result = Value(node, (node.type.channels, *source.shape[1:]))
        return (result.like(x) if stays else result).moved(1, dim)

    def then(self, *steps: Op) -> "Value":
        """The result of ops that keep the shape."""
        anywhere = all(map(_treats_all_elements_alike, steps))
        node = self.stored if anywhere else self.node
        for step in steps:
            node = step(node)
        return Value(node, self.shape, self.order if anywhere else ())

    def reshaped(self, shape: tuple[int, ...]) -> "Value":
        if self.order and shape == self.shape:
            return self
        if self.has_features_last and shape[-1:] == self.shape[-1:]:
            # Pixels become tokens, or tokens pixels, and the channels stay where they are.
            # Axes of length one go first, where they leave the IR's rows and columns as they are.
            axes = [len(shape) - 1, *np.argsort(np.greater(shape[:-1], 1), kind="stable").tolist()]
            x = self.moved(-1, 1)
            x = x.unpermuted if x.has_pixels_in_order else Value(x.node, x.shape)
            return x.reshaped(tuple(shape[n] for n in axes)).permuted([0, *np.argsort(axes) + 1])
        wanted = channels_last_shape(shape)
        same = wanted == self.node.type.shape
        return Value(self.node if same else ops.Reshape(wanted)(self.node), shape)

    def ir_axis(self, dim: int) -> int:
        """The axis of `node` for a PyTorch dimension."""
        dim %= self.rank
        supported(dim != 0, "working across the batch")
        supported(self.rank <= 4 or dim in (1, self.rank - 1), "an inner axis of over four")
        return 2 if dim == 1 else dim - self.rank + 2


def _treats_all_elements_alike(op: Op) -> bool:
    arrays = [value for value in vars(op).values() if isinstance(value, np.ndarray)]
    return isinstance(op, ops.Elementwise) and all(len(array) == 1 for array in arrays)


CONVERTERS: dict[str, Callable[..., Any]] = {}
"""By the name of a function or method. Each takes PyTorch's arguments, with a `Value` for each
tensor that depends on the input.

It returns a `Value`, or a node whose elements are in the order of PyTorch's result, or a list.
"""


def converts(*names: str) -> Callable[[F], F]:
    def register(converter: F) -> F:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def supported(condition: object, what: str) -> None:
    if not condition:
        raise QCompileError(f"{what} is not supported")


def to_array(tensor: Tensor) -> Array:
    """A copy, so that further training cannot change a frozen graph."""
    return tensor.detach().float().cpu().numpy().copy()
