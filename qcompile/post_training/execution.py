"""Runs IR nodes in PyTorch, which is faster than the interpreter and gives gradients.

An op that is not listed here runs in NumPy. It gives the same result, but passes no gradient.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from math import inf

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qcompile.ir import F32, Array, Node, Op, Window, ops
from qcompile.ir.interpreter import evaluate
from qcompile.ir.window import NO_PADDING

Substitutes = Mapping[Node, Callable[[Tensor], Tensor]]
"""Functions to call in place of some layers."""

_FUNCTIONS: dict[type[Op], Callable[..., Tensor]] = {
    ops.Add: torch.add,
    ops.Divide: torch.div,
    ops.Erf: torch.erf,
    ops.Exp: torch.exp,
    ops.MatMul: torch.matmul,
    ops.Maximum: torch.maximum,
    ops.Multiply: torch.mul,
    ops.Sigmoid: torch.sigmoid,
    ops.Sqrt: torch.sqrt,
}


def run_nodes(
    nodes: Sequence[Node],
    known: Mapping[Node, Tensor],
    wanted: Collection[Node],
    substitutes: Substitutes,
) -> dict[Node, Tensor]:
    """The `wanted` values for one batch. `known` holds whatever `nodes` read from outside."""
    values, batch = dict(known), len(next(iter(known.values())))
    readers = Counter(source for node in nodes for source in node.inputs)
    for node in nodes:
        inputs = [values[source] for source in node.inputs]
        if node in substitutes:
            values[node] = substitutes[node](*inputs)
        else:
            values[node] = _run(node, inputs, batch)
        for source in node.inputs:
            readers[source] -= 1
            if not readers[source] and source not in wanted:
                del values[source]
    return {node: values[node] for node in wanted}


def convolve(
    x: Tensor, weight: Tensor, window: Window, groups: int, bias: Tensor | None = None
) -> Tensor:
    """`weight` is [outputs, height, width, inputs per group]."""
    padding = window.padding
    if any(before != after for before, after in padding):
        x, padding = padded(x, window), NO_PADDING
    sides = [before for before, _ in padding]
    result = functional.conv2d(
        _planar(x), _planar(weight), bias, window.stride, sides, window.dilation, groups
    )
    return _interleaved(result)


def padded(x: Tensor, window: Window, value: float = 0.0) -> Tensor:
    rows, columns = window.padding
    return functional.pad(x, (0, 0, *columns, *rows), value=value) if any(rows + columns) else x


def as_tensor(array: Array) -> Tensor:
    """It shares the array's memory where PyTorch allows that."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _run(node: Node, inputs: Sequence[Tensor], batch: int) -> Tensor:
    if inputs and all(value.type.element == F32 for value in (node, *node.inputs)):
        result = _run_floats(node, inputs)
        if result is not None:
            return result
    return as_tensor(evaluate(node, [x.detach().numpy() for x in inputs], batch))


def _run_floats(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if function := _FUNCTIONS.get(type(node.op)):
        return function(*inputs)
    x = inputs[0]
    match op := node.op:
        case ops.Conv():
            return convolve(x, as_tensor(op.values).float(), op.window, op.groups)
        case ops.Affine():
            return torch.addcmul(as_tensor(op.shift), x, as_tensor(op.scale))
        case ops.Clip():
            return functional.hardtanh(x, op.lo, op.hi) if op.lo < op.hi else None
        case ops.Leaky():
            return torch.where(x < 0, x * as_tensor(op.slope), x)
        case ops.SumChannels():
            return x.sum(3, keepdim=True)
        case ops.Standardize():
            return functional.layer_norm(x, x.shape[3:], eps=op.epsilon)
        case ops.Softmax():
            return x.log_softmax(3) if op.log else x.softmax(3)
        case ops.Attention():
            return _attend(op, inputs)
        case ops.Rearrange():
            return x.flatten(1)[:, as_tensor(op.sources(node.input.type.shape)).long()]
        case ops.Concat():
            return torch.cat(list(inputs), op.axis + 1)
        case ops.Take():
            return x[..., as_tensor(op.channels).long()]
        case ops.Reshape(shape=(height, width, channels)):
            return _interleaved(_planar(x).reshape(len(x), channels, height, width))
        case ops.Pad(padding=(rows, columns, channels)):
            return functional.pad(x, (*channels, *columns, *rows), value=op.value)
        case ops.Resize():
            return x[:, list(op.rows)][:, :, list(op.columns)]
        case ops.MaxPool(window=window):
            source = _planar(padded(x, window, -inf))
            pooled = functional.max_pool2d(source, window.size, window.stride, 0, window.dilation)
            return _interleaved(pooled)
        case ops.AvgPool() | ops.AdaptivePool() if op.averages:
            down, across = (_averaging(op, axis, x.shape[axis + 1]) for axis in (0, 1))
            return across @ (down @ x.flatten(2)).unflatten(2, x.shape[2:])
    return None


def _attend(op: ops.Attention, inputs: Sequence[Tensor]) -> Tensor:
    batch, rows = inputs[0].shape[:2]
    q, k, v = (
        torch.stack(
            [x.flatten(0, 1).narrow(2, head[0], len(head)) for head in op.channels(side)], 1
        )
        for side, x in enumerate(inputs)
    )
    bias = None if op.bias is None else as_tensor(op.bias)
    bias = bias.repeat(batch, 1, 1, 1) if bias is not None and len(bias) > 1 else bias
    result = functional.scaled_dot_product_attention(q, k, v, bias, scale=op.scale)
    return result.transpose(1, 2).flatten(2).unflatten(0, (batch, rows))


def _averaging(op: ops.Pooling, axis: int, length: int) -> Tensor:
    """The matrix that pools along one axis."""
    spans = op.spans(axis, length)
    matrix = torch.zeros(len(spans), length)
    for row, span, divisor in zip(matrix, spans, op.divisors(axis, length), strict=True):
        row[list(span)] = 1 / divisor
    return matrix


def _planar(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _interleaved(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)
