"""Reshaping, indexing, joining and padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from qcompile.errors import QCompileError
from qcompile.frontend.decompositions.movement import select
from qcompile.frontend.torch.geometry import pad_by_copying, paired_padding
from qcompile.frontend.torch.value import Value, converts, gather, supported
from qcompile.ir import Node, ops

__all__ = ["gather"]

CASTS = ("float", "to", "type", "type_as", "cpu", "cuda")


@converts("contiguous", "clone", "detach", "data", "requires_grad", "positive", "pos")
def identity(input: Value, *args: Any, **kwargs: Any) -> Value:
    return input


@converts(*CASTS)
def cast(input: Value, source: torch.dtype, target: torch.dtype) -> Value:
    supported(source == target, f"a {target} tensor")
    return input


@converts("setitem")
def assign(input: Any, index: Any, value: Any) -> Value:
    raise QCompileError("assigning to part of a tensor is not supported; use torch.cat")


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
    cropped = select(input.node, *kept)
    added = tuple((max(before, 0), max(after, 0)) for before, after in amounts)
    return ops.Pad(added, float(value or 0))(cropped) if any(map(any, added)) else cropped
