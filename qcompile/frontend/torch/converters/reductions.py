"""Reductions and softmax.

An index, as `argmax` gives, is a float in the graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from qcompile.frontend.decompositions import functions, reductions
from qcompile.frontend.torch.converters.arithmetic import maximum, minimum
from qcompile.frontend.torch.value import Value, converts, supported
from qcompile.ir import Node, ops

AlongAxes = Callable[[Node, Sequence[int]], Node]
"""IR ops along the listed axes of the IR. Those axes stay, though their lengths may change."""


def along(x: Value, dim: Any, function: AlongAxes) -> Value:
    """`function` along PyTorch's dimensions, applied to `x` as it is stored."""
    dims = _dims(x, dim)
    if x.order:
        return along(x.unpermuted, [x.order[d - 1] + 1 for d in dims], function).like(x)
    inner = set(range(2, x.rank - 1))  # the IR's rows stand for all of these
    if inner & set(dims) and not inner <= set(dims):
        return _along_channels(x, dims, function)
    axes = {2 if d == 1 else 1 if d == x.rank - 1 else 0 for d in dims}
    node = function(x.node, sorted(axes))
    height, width, channels = node.type.shape
    rows = x.shape[1:-1] if height == x.node.type.shape[0] else (height, *[1] * (len(inner) - 1))
    return Value(node, (channels, *rows, width)[: len(x.shape)])


def _along_channels(x: Value, dims: list[int], function: AlongAxes) -> Value:
    order = [0, *dims, *(d for d in range(1, x.rank) if d not in dims)]
    moved = x.permuted(order)
    lengths, rest = moved.shape[: len(dims)], moved.shape[len(dims) :]
    node = function(moved.reshaped((prod(lengths), *rest)).node, [reductions.CHANNELS])
    if node.type.channels != prod(lengths):
        lengths = (node.type.channels, *[1] * (len(dims) - 1))
    return Value(node, ()).reshaped((*lengths, *rest)).permuted(np.argsort(order).tolist())


def _dims(x: Value, dim: Any) -> list[int]:
    dims = [] if dim is None else sorted({d % x.rank for d in np.atleast_1d(dim).tolist()})
    supported(dims and 0 not in dims, "working across the batch")
    return dims


def _reduction(function: AlongAxes) -> Callable[..., Value]:
    def convert(
        input: Value,
        dim: Any = None,
        keepdim: bool = False,
        *,
        axis: Any = None,
        keepdims: bool = False,
        dtype: Any = None,
    ) -> Value:
        return along(input, dim if axis is None else axis, function)

    return convert


def _log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    top = reductions.largest(x, axes)
    return ops.Add()(ops.Log()(reductions.total(ops.Exp()(functions.subtract(x, top)), axes)), top)


mean = converts("mean")(_reduction(reductions.mean))
converts("sum")(_reduction(reductions.total))
converts("amax")(_reduction(reductions.largest))
converts("amin")(_reduction(reductions.smallest))
converts("logsumexp")(_reduction(_log_sum_exp))


@converts("topk")
def top_k(
    input: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    def part(index: int, x: Node, axes: Sequence[int]) -> Node:
        return reductions.top_k(x, axes[0], k, largest)[index]

    return [along(input, dim, partial(part, index)) for index in (0, 1)]


@converts("argmax")
def argmax(input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return top_k(input, 1, _dims(input, dim)[0])[1]


@converts("argmin")
def argmin(input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return top_k(input, 1, _dims(input, dim)[0], largest=False)[1]


@converts("max")
def largest(input: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    if isinstance(second := dim if other is None else other, Value | Tensor):
        return maximum(input, second)
    return [along(input, dim, reductions.largest), argmax(input, dim)]


@converts("min")
def smallest(input: Any, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    if isinstance(second := dim if other is None else other, Value | Tensor):
        return minimum(input, second)
    return [along(input, dim, reductions.smallest), argmin(input, dim)]


@converts("var")
def variance(
    input: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    count = prod(input.shape[d - 1] for d in _dims(input, dim))
    freedom = count - (int(unbiased) if correction is None else correction)
    supported(freedom > 0, "the variance of a single value")

    def function(x: Node, axes: Sequence[int]) -> Node:
        squares = functions.power(functions.subtract(x, reductions.mean(x, axes)), 2)
        return ops.Affine(count / freedom)(reductions.mean(squares, axes))

    return along(input, dim, function)


@converts("std")
def deviation(*args: Any, **kwargs: Any) -> Value:
    return variance(*args, **kwargs).then(ops.Sqrt())


@converts("var_mean")
def variance_and_mean(input: Value, dim: Any = None, *args: Any, **kwargs: Any) -> list[Value]:
    return [variance(input, dim, *args, **kwargs), mean(input, dim)]


@converts("std_mean")
def deviation_and_mean(input: Value, dim: Any = None, *args: Any, **kwargs: Any) -> list[Value]:
    return [deviation(input, dim, *args, **kwargs), mean(input, dim)]


@converts("norm", "linalg_vector_norm")
def norm(
    input: Value,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
    ord: Any = None,
) -> Value:
    order = p if ord is None else ord
    return along(input, dim, partial(reductions.norm, order=2 if order in ("fro", None) else order))


@converts("normalize")
def normalize(input: Value, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Value:
    return along(input, dim, partial(reductions.normalize, order=p, epsilon=eps))


@converts("softmax")
def softmax(input: Value, dim: int | None = None, dtype: Any = None, **_: Any) -> Value:
    return along(input, _implicit(input) if dim is None else dim, reductions.softmax)


@converts("log_softmax")
def log_softmax(input: Value, dim: int | None = None, dtype: Any = None, **_: Any) -> Value:
    function = partial(reductions.softmax, log=True)
    return along(input, _implicit(input) if dim is None else dim, function)


def _implicit(x: Value) -> int:
    """The dimension that PyTorch's softmax takes when it is given none."""
    return 0 if x.rank in (1, 3) else 1
