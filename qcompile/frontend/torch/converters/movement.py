"""Reshaping, indexing, joining and padding."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcompile.frontend.torch.geometry import pad_by_copying, paired_padding
from qcompile.frontend.torch.value import Value, converts, supported
from qcompile.ir import Array, Node, ops
from qcompile.ir.types import to_channels_last

REARRANGEMENTS = {
    "channel_shuffle",
    "chunk",
    "expand",
    "expand_as",
    "flip",
    "getitem",
    "index_select",
    "narrow",
    "permute",
    "pixel_shuffle",
    "pixel_unshuffle",
    "repeat",
    "repeat_interleave",
    "roll",
    "split",
    "transpose",
    "unbind",
}
"""Ops that only pick and reorder elements; `rearrange` converts them all."""


@converts("flatten", "unflatten", "reshape", "reshape_as", "view_as", "squeeze", "unsqueeze")
@converts("contiguous", "clone", "detach", "float", "to", "type_as")
def keep_order(input: Value, *args: Any, **kwargs: Any) -> Node:
    """The elements stay in order; the freezer gives the node its new shape."""
    return input.node


@converts("cat", "concat", "concatenate")
def cat(tensors: Sequence[Value], dim: int = 0, axis: int | None = None) -> Node:
    supported(all(isinstance(part, Value) for part in tensors), "joining a constant")
    along = tensors[0].ir_axis(dim if axis is None else axis)
    nodes = [part.node for part in tensors]
    return nodes[0] if len(nodes) == 1 else ops.Concat(along)(*nodes)


@converts("pad")
def pad(input: Value, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Node:
    if mode != "constant":
        supported(min(pad) >= 0, f"negative {mode} padding")
        return pad_by_copying(input.node, paired_padding(pad), mode)
    amounts = [(0, 0)] * 3
    for position, pair in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if any(pair):
            amounts[input.ir_axis(-1 - position)] = pair
    kept = [
        np.arange(max(-before, 0), length + min(after, 0))
        for length, (before, after) in zip(input.node.type.shape, amounts, strict=True)
    ]
    cropped = _select(input.node, *kept)
    added = tuple((max(before, 0), max(after, 0)) for before, after in amounts)
    return ops.Pad(added, float(value or 0))(cropped) if any(map(any, added)) else cropped


def rearrange(x: Value, batch: int, run: Callable[[Tensor], Any]) -> Value | list[Value]:
    """Convert an op by running it on the elements' own numbers, and reading where they went."""
    size = prod(x.shape)
    moved = run(torch.arange(batch * size).view(batch, *x.shape))

    def convert(numbers: Tensor) -> Value:
        within = len(numbers) == batch and all(
            torch.equal(numbers[sample], numbers[0] + sample * size) for sample in range(batch)
        )
        supported(within and numbers[0].max() < size, "mixing or picking samples of the batch")
        return Value(gather(x, numbers[:1].numpy()), tuple(numbers.shape[1:]))

    return convert(moved) if isinstance(moved, Tensor) else [convert(part) for part in moved]


def gather(x: Value, numbers: Array) -> Node:
    """The elements of `x` whose numbers, in PyTorch's order, a batch of one lists."""
    height, width, channels = x.node.type.shape
    wanted = to_channels_last(numbers)[0]
    channel, row, column = np.unravel_index(wanted, (channels, height, width))
    picks = row[:, 0, 0], column[0, :, 0], channel[0, 0]
    if all((a == b).all() for a, b in zip((row, column, channel), np.ix_(*picks), strict=True)):
        return _select(x.node, *picks)
    flat = ops.Take(numbers.ravel().astype(np.int32))(x.reshaped((prod(x.shape),)).node)
    return Value(flat, (numbers.size,)).reshaped(numbers.shape[1:]).node


def _select(x: Node, rows: Array, columns: Array, channels: Array) -> Node:
    height, width, depth = x.type.shape
    if not (np.array_equal(rows, range(height)) and np.array_equal(columns, range(width))):
        x = ops.Resize(tuple(rows.tolist()), tuple(columns.tolist()))(x)
    return x if np.array_equal(channels, range(depth)) else ops.Take(channels.astype(np.int32))(x)
