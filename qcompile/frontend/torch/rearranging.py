"""Ops that only pick and reorder elements. One is converted by running it on the elements' own
numbers, and reading where they went."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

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

    def unfolded(self, batch: int) -> Value:
        """The batch split off from the first axis, into which a reshape had folded it."""
        supported(self.numbers.dim() and len(self.numbers) % batch == 0, MIXING)
        result = _settled(self.source, self.numbers.unflatten(0, (batch, -1)), batch)
        supported(isinstance(result, Value), MIXING)
        assert isinstance(result, Value)
        return result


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
