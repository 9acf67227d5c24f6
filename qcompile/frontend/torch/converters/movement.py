"""Joining, padding and copying."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from qcompile.frontend.decompositions.movement import select
from qcompile.frontend.torch.converters.broadcasting import constant_node, without_batch
from qcompile.frontend.torch.geometry import pad_by_copying, paired_padding
from qcompile.frontend.torch.value import Value, converts, supported
from qcompile.ir import Node, ops


@converts("contiguous", "clone", "detach", "data", "requires_grad", "positive", "cpu", "cuda")
def identity(input: Value, *args: Any, **kwargs: Any) -> Value:
    return input


@converts("cat", "concat", "concatenate")
def cat(tensors: Sequence[Value | Tensor], dim: int = 0, axis: int | None = None) -> Value:
    first = next(part for part in tensors if isinstance(part, Value))
    dim = (dim if axis is None else axis) % first.rank
    tensors = [x for x in tensors if isinstance(x, Value) or x.numel()]
    if dim and any(isinstance(x, Value) and x.has_features_last for x in tensors):
        # Tokens, such as a class token and the patches, keep their features as channels.
        turned = [x.moved(-1, 1) if isinstance(x, Value) else x.movedim(-1, 1) for x in tensors]
        stored = [Value(x.node, x.shape) if isinstance(x, Value) else x for x in turned]
        return cat(stored, 1 if dim == first.rank - 1 else dim + 1).moved(1, -1)
    parts = [_as_value(x, first.rank) for x in tensors]
    if first.order and all(part.order == first.order for part in parts):
        supported(dim, "working across the batch")
        return cat([part.unpermuted for part in parts], first.order[dim - 1] + 1).like(first)
    if first.rank > 4 and 1 < dim < first.rank - 1:  # the IR's rows stand for several axes
        moved = [part.moved(dim, 1) for part in parts]
        return cat([Value(part.node, part.shape) for part in moved], 1).moved(1, dim)
    along, shape = first.ir_axis(dim), list(first.shape)
    shape[dim - 1] = sum(part.shape[dim - 1] for part in parts)
    nodes = [part.node for part in parts]
    return Value(nodes[0] if len(nodes) == 1 else ops.Concat(along)(*nodes), tuple(shape))


@converts("stack")
def stack(tensors: Sequence[Value | Tensor], dim: int = 0) -> Value:
    first = next(part for part in tensors if isinstance(part, Value))
    joined = (
        cat(tensors, 1)
        if first.shape
        else cat([_as_value(x, 1).reshaped((1,)) for x in tensors], 1)
    )
    return joined.reshaped((len(tensors), *first.shape)).moved(1, dim)


def _as_value(x: Value | Tensor, rank: int) -> Value:
    if isinstance(x, Value):
        return x
    sample = without_batch(x, rank)
    return Value(constant_node(sample), sample.shape)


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
    cropped = select(input.node, *kept)
    added = tuple((max(before, 0), max(after, 0)) for before, after in amounts)
    return ops.Pad(added, float(value or 0))(cropped) if any(map(any, added)) else cropped
