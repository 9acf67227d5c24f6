"""Ops that only pick and reorder elements. One is converted by running it on the elements' own
numbers, and reading where they went."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.frontend.decompositions.movement import gather
from qcompile.frontend.torch.value import Value, supported

MIXING = "mixing or picking samples of the batch"

RESHAPES = {
    *("flatten", "unflatten", "reshape", "reshape_as", "view", "view_as", "squeeze", "unsqueeze"),
}
PERMUTATIONS = {
    "movedim",
    "moveaxis",
    "mT",
    "permute",
    "swapaxes",
    "swapdims",
    "t",
    "T",
    "transpose",
}
REARRANGEMENTS = {
    *RESHAPES,
    *PERMUTATIONS,
    *("broadcast_to", "expand", "expand_as", "repeat", "repeat_interleave", "tile"),
    *("chunk", "split", "split_with_sizes", "tensor_split", "unbind"),
    *("getitem", "index_select", "narrow", "select", "unfold"),
    *("channel_shuffle", "flip", "pixel_shuffle", "pixel_unshuffle", "roll", "rot90"),
}


@dataclass(frozen=True)
class Mixed:
    """A tensor whose first axis is not the batch, on its way back to one whose first axis is."""

    source: Value
    numbers: Tensor  # of the source's elements, counted through the whole batch

    def fold(self, batch: int) -> "Fold":
        samples = self.numbers // prod(self.source.shape)
        for axis in range(samples.dim()):
            along = samples.movedim(axis, -1)[(0,) * (samples.dim() - 1)]
            if (changes := along.diff().nonzero()).numel():
                inner = int(changes[0]) + 1
                supported(len(along) % (inner * batch) == 0, MIXING)
                return Fold(axis - samples.dim(), len(along) // (inner * batch), batch)
        raise QCompileError(f"{MIXING} is not supported")

    def unfolded(self, fold: "Fold") -> Value:
        result = _settled(self.source, fold.undone(self.numbers), fold.batch)
        supported(isinstance(result, Value), MIXING)
        assert isinstance(result, Value)
        return result


@dataclass(frozen=True)
class Fold:
    """Where a tensor holds the batch, as in `[batch * heads, tokens, depth]` or `[tokens, batch]`.

    Unfolded, the tensor has the batch in front, and still that axis with what is left of it.
    """

    axis: int  # counted from the end
    outer: int  # how many times the axis goes through the batch
    batch: int

    def undone(self, x: Tensor) -> Tensor:
        has_axis = x.dim() >= -self.axis and x.shape[self.axis] % (self.outer * self.batch) == 0
        supported(has_axis, MIXING)
        split = x.unflatten(self.axis, (self.outer, self.batch, -1))
        return split.movedim(self.axis - 1, 0).flatten(self.axis - 1, self.axis)

    def redone(self, x: Value) -> Mixed:
        split = numbered(x, self.batch).unflatten(self.axis, (self.outer, -1))
        return Mixed(x, split.movedim(0, self.axis - 1).flatten(self.axis - 2, self.axis))


def rearrange(name: str, x: Value | Mixed, batch: int, run: Callable[[Tensor], Any]) -> Any:
    """A `Value` or a `Mixed` for the result of `run`, or a list of them."""
    if isinstance(x, Mixed):
        source, numbers = x.source, x.numbers.contiguous()
    else:
        source, numbers = x, numbered(x, batch)
    moved = run(numbers)
    if not isinstance(moved, Tensor):
        return [_settled(source, part, batch) for part in moved]
    if isinstance(x, Value) and name in PERMUTATIONS:
        # Only a tensor whose axes all differ in length shows where each one went.
        lengths = run(torch.empty(tuple(range(2, x.rank + 2)), device="meta")).shape
        if lengths[0] == 2:
            return x.permuted([length - 2 for length in lengths])
    if isinstance(x, Value) and name in RESHAPES and moved.shape[:1] == (batch,):
        return x.reshaped(tuple(moved.shape[1:]))
    return _settled(source, moved, batch)


def narrowed(x: Value, dim: int, start: int, length: int) -> Value:
    """As `Tensor.narrow`."""
    supported(dim % x.rank, "working across the batch")
    result = _settled(x, numbered(x, 1).narrow(dim, start, length), 1)
    assert isinstance(result, Value)
    return result


def numbered(x: Value, batch: int) -> Tensor:
    return torch.arange(batch * prod(x.shape)).view(batch, *x.shape)


def _settled(source: Value, numbers: Tensor, batch: int) -> Value | Mixed:
    """A `Value` if each sample holds the same elements of its own."""
    size, shape = prod(source.shape), tuple(numbers.shape[1:])
    supported(numbers.numel(), "an empty tensor")
    if numbers.shape[:1] != (batch,) or numbers[0].max() >= size:
        return Mixed(source, numbers)
    if not all(torch.equal(numbers[n], numbers[0] + n * size) for n in range(1, batch)):
        return Mixed(source, numbers)
    if torch.equal(numbers[0].flatten(), torch.arange(size)):
        return source.reshaped(shape)
    if not source.order:
        return Value(gather(source.node, numbers[0].numpy()), shape)
    picked = numbered(source.unpermuted, 1)[0].permute(source.order).flatten()[numbers[0]].numpy()
    if len(shape) != len(source.shape):
        return Value(gather(source.stored, picked), shape)
    stored = picked.transpose(np.argsort(source.order))  # such as a slice, which keeps the order
    return Value(gather(source.stored, stored), stored.shape).like(source)
