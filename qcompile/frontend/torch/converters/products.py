"""Matrix products and attention."""

from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from qcompile.frontend.decompositions.movement import swap_axes
from qcompile.frontend.torch.converters.arithmetic import add, multiply
from qcompile.frontend.torch.converters.broadcasting import constant_node, without_batch
from qcompile.frontend.torch.converters.layers import weighted_layer
from qcompile.frontend.torch.converters.reductions import softmax
from qcompile.frontend.torch.converters.steps import where
from qcompile.frontend.torch.rearranging import rearrange
from qcompile.frontend.torch.value import Value, converts, supported
from qcompile.ir import Node, ops
from qcompile.ir.ops.attention import compact_bias

Matrices = Value | Tensor


@converts("matmul", "mm", "bmm")
def matrix_product(input: Matrices, other: Matrices) -> Value | Node:
    if isinstance(other, Tensor) and prod(other.shape[:-2]) == 1 and other.dim() <= _rank(input):
        return weighted_layer("linear", input, other.reshape(other.shape[-2:]).t())
    outer, (a, b) = _as_rows(input, other)
    return _from_rows(ops.MatMul()(a, b), outer)


@converts("baddbmm")
def added_product(
    input: Matrices, batch1: Matrices, batch2: Matrices, *, beta: float = 1, alpha: float = 1
) -> Value:
    outer, (a, b) = _as_rows(batch1, batch2)
    product = multiply(_from_rows(ops.MatMul()(a, b), outer), alpha)
    return add(product, input, alpha=beta) if beta else product


@converts("scaled_dot_product_attention")
def attention(
    query: Matrices,
    key: Matrices,
    value: Matrices,
    attn_mask: Matrices | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    supported(dropout_p == 0, "dropout that stays on in eval mode")
    if enable_gqa:
        key, value = (_repeated(x, query.shape[-3] // x.shape[-3]) for x in (key, value))
    outer, (q, k, v) = _as_rows(query, key, value)
    scale = q.type.channels**-0.5 if scale is None else scale
    pairs = q.type.shape[1], k.type.shape[1]
    mask = torch.full(pairs, -inf).triu(1) if is_causal else attn_mask
    if isinstance(mask, Value):
        scores = _from_rows(ops.Affine(scale)(ops.MatMul()(q, swap_axes(k, 1, 2))), outer)
        (shares,) = _as_rows(softmax(add(scores, mask), -1))[1]
        return _from_rows(ops.MatMul()(shares, v), outer)
    bias = None
    if mask is not None:
        sample = without_batch(mask, len(outer) + 3)
        bias = compact_bias(np.broadcast_to(sample, (*outer, *pairs)).reshape(-1, 1, *pairs))
    depths = q.type.channels, k.type.channels, v.type.channels
    return _from_rows(ops.Attention(depths, scale=scale, bias=bias)(q, k, v), outer)


def additive(mask: Matrices) -> Matrices:
    """A mask of truth values, as what it adds to the scores."""
    return where(mask, 0.0, -inf) if isinstance(mask, Value) else torch.where(mask, 0.0, -inf)


def _rank(x: Matrices) -> int:
    return x.rank if isinstance(x, Value) else x.dim()


def _repeated(x: Matrices, times: int) -> Matrices:
    if isinstance(x, Tensor):
        return x.repeat_interleave(times, -3)
    return rearrange("repeat_interleave", x, 1, lambda n: n.repeat_interleave(times, -3))


def _as_rows(*operands: Matrices) -> tuple[tuple[int, ...], list[Node]]:
    """The leading sizes that they broadcast to, and each with one matrix in every row."""
    rank = max(map(_rank, operands))
    is_batched = all(x.rank == rank if isinstance(x, Value) else x.dim() > 1 for x in operands)
    supported(rank > 2 and is_batched, "a matrix product across the batch, or with a vector")
    samples = [x if isinstance(x, Value) else without_batch(x, rank) for x in operands]
    outer = np.broadcast_shapes(*(x.shape[:-2] for x in samples))

    def node(x: Value | np.ndarray) -> Node:
        shape = (*outer, *x.shape[-2:])
        if not isinstance(x, Value):
            return constant_node(np.moveaxis(np.broadcast_to(x, shape), -1, 0))
        whole = x if x.shape == shape else rearrange("expand", x, 1, lambda n: n.expand(1, *shape))
        return whole.moved(-1, 1).node

    return outer, list(map(node, samples))


def _from_rows(node: Node, outer: tuple[int, ...]) -> Value:
    _, width, channels = node.type.shape
    return Value(node, (channels, *outer, width)).moved(1, -1)
