"""Matrix products and attention."""

from math import inf, prod

import numpy as np

from qcompile.frontend.decompositions import reductions
from qcompile.frontend.decompositions.einsum import as_product
from qcompile.frontend.onnx.axes import along
from qcompile.frontend.onnx.call import Call, converts
from qcompile.frontend.onnx.converters.elementwise import add, multiply
from qcompile.frontend.onnx.converters.layers import dense, moved_operand
from qcompile.frontend.onnx.pointwise import constant_node, one_sample
from qcompile.frontend.onnx.tensors import (
    Operand,
    ShapeMismatch,
    View,
    as_view,
    constant,
    numbered,
    real,
    varies,
    viewed,
    whole_shape,
)
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, Node, ops

_UNDERSTOOD = {"is_causal", "kv_num_heads", "q_num_heads", "scale", "softmax_precision"}
_OFF = {"softcap": 0, "qk_matmul_output_mode": 0, "left_window_size": -1, "right_window_size": -1}
"""Attributes of `Attention`; the last with the values at which they do nothing."""


@converts("Gemm")
def gemm(call: Call, a: Operand, b: Operand, bias: Operand | None = None) -> Operand:
    a, b = (
        moved_operand(call, x, np.transpose) if call.get(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    y = matmul(call, a, b)
    y = y if call.get("alpha", 1) == 1 else multiply(call, y, np.array(call.get("alpha")))
    if bias is None:
        return y
    beta = np.array(call.get("beta", 1.0))
    return add(call, y, multiply(call, bias, beta) if varies(bias) else constant(bias) * beta)


@converts("MatMul")
def matmul(call: Call, a: Operand, b: Operand) -> Operand:
    """With one constant matrix it is a dense layer."""
    shapes = [whole_shape(x, call.batch) for x in (a, b)]
    supported(min(map(len, shapes)) >= 2, "a product with a vector")

    def is_one_matrix(x: Operand) -> bool:
        return not varies(x) and prod(x.shape[:-2]) == 1

    if is_one_matrix(b) and len(shapes[1]) <= len(shapes[0]):
        return dense(call, a, moved_operand(call, b, lambda w: w.reshape(w.shape[-2:]).T), -1)
    if is_one_matrix(a) and len(shapes[0]) <= len(shapes[1]):
        return dense(call, b, moved_operand(call, a, lambda w: w.reshape(w.shape[-2:])), -2)
    if shapes[0][-1] != shapes[1][-2]:
        raise ShapeMismatch(f"cannot multiply tensors of shapes {shapes[0]} and {shapes[1]}")
    return _product(call, a, b, np.broadcast_shapes(*(shape[:-2] for shape in shapes)))


def _product(call: Call, a: Operand, b: Operand, outer: tuple[int, ...]) -> Operand:
    """The batch may lie anywhere in the `outer` axes, as it does in `[batch * heads, ...]`."""
    batch = call.batch
    supported(prod(outer) % batch == 0, "working across the batch")

    def matrices(x: Array) -> Array:
        return np.broadcast_to(x, (*outer, *x.shape[-2:])).reshape(-1, *x.shape[-2:])

    first = as_view(a if varies(a) else b, batch)
    ranked = np.argsort(matrices(first.numbers)[:, 0, 0] // prod(first.source.shape), kind="stable")

    def as_rows(x: Operand) -> Node:
        view = as_view(x, batch) if varies(x) else None
        values = matrices(view.numbers if view else constant(x))[ranked]
        values = np.moveaxis(values.reshape(batch, -1, *values.shape[1:]), -1, 1)
        if view:
            return real(View(view.source, values, batch)).node
        return constant_node(one_sample(values, values.ndim))

    node = ops.MatMul()(as_rows(a), as_rows(b))
    rows, width, channels = node.type.shape
    numbers = np.moveaxis(numbered((batch, channels, rows, width)), 1, -1)
    numbers = numbers.reshape(-1, width, channels)[np.argsort(ranked)]
    source = Value(node, (channels, rows, width))
    return viewed(source, numbers.reshape(*outer, width, channels), batch)


@converts("Einsum")
def einsum(call: Call, *operands: Operand) -> Operand:
    product = as_product(call.get("equation"), [whole_shape(x, call.batch) for x in operands])

    def arranged(n: int, axes: list[int], shape: list[int]) -> Operand:
        return moved_operand(call, operands[n], lambda x: x.transpose(axes).reshape(shape))

    y = matmul(call, arranged(*product.left), arranged(*product.right))
    return moved_operand(call, y, lambda n: n.reshape(product.shape).transpose(product.axes))


@converts("Attention")
def attention(
    call: Call, q: Operand, k: Operand, v: Operand, mask: Operand | None = None, *cache: Operand
) -> Operand:
    supported(all(x is None for x in cache), "attention with a cache or with lengths")
    for attribute in call.proto.attribute:
        is_off = call.get(attribute.name) == _OFF.get(attribute.name)
        supported(attribute.name in _UNDERSTOOD or is_off, f"attention with {attribute.name}")
    is_packed = len(whole_shape(q, call.batch)) == 3
    heads = call.get("q_num_heads") if is_packed else whole_shape(q, call.batch)[1]

    def by_head(x: Array, count: int) -> Array:
        x = x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2) if is_packed else x
        return x.repeat(heads // x.shape[1], 1)

    q = moved_operand(call, q, lambda x: by_head(x, heads))
    k = moved_operand(call, k, lambda x: by_head(x, call.get("kv_num_heads")).swapaxes(2, 3))
    v = moved_operand(call, v, lambda x: by_head(x, call.get("kv_num_heads")))
    scores = multiply(call, matmul(call, q, k), np.array(call.get("scale", q.shape[-1] ** -0.5)))
    bias = np.triu(np.full(scores.shape[-2:], -inf if call.get("is_causal") else 0.0), 1)
    if mask is not None:
        supported(not varies(mask), "attention with a mask that depends on the input")
        supported(mask.shape[-1:] == bias.shape[-1:], "attention with a mask of too few keys")
        values = constant(mask)
        bias = bias + (np.where(values, 0, -inf) if values.dtype == bool else values)
    supported(np.isfinite(bias.max(axis=-1)).all(), "a mask that hides every key from a query")
    scores = add(call, scores, bias) if bias.any() else scores
    y = matmul(call, along(call, scores, [-1], reductions.softmax), v)
    if not is_packed:
        return y
    return moved_operand(call, y, lambda n: n.swapaxes(1, 2).reshape(len(n), n.shape[2], -1))
