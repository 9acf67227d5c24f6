"""Reductions, softmax and normalisations."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from qcompile.frontend.decompositions import functions, reductions
from qcompile.frontend.onnx.axes import Lines, along, counted_from_start
from qcompile.frontend.onnx.call import Call, converts
from qcompile.frontend.onnx.converters.elementwise import add, multiply
from qcompile.frontend.onnx.tensors import (
    Operand,
    View,
    constant,
    mapped,
    real,
    rearranged,
    viewed,
    whole_shape,
)
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Node, ops

Axes = Sequence[int]
LONGEST_REACH = 64  # of a local response norm, which takes an op for each channel of its window


def _log_sum_exp(x: Node, axes: Axes) -> Node:
    largest = reductions.largest(x, axes)
    powers = ops.Exp()(functions.subtract(x, largest))
    return ops.Add()(ops.Log()(reductions.total(powers, axes)), largest)


_REDUCTIONS: dict[str, Callable[[Node, Axes], Node]] = {
    "ReduceL1": partial(reductions.norm, order=1),
    "ReduceL2": reductions.norm,
    "ReduceLogSum": lambda x, axes: ops.Log()(reductions.total(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": reductions.largest,
    "ReduceMean": reductions.mean,
    "ReduceMin": reductions.smallest,
    "ReduceSum": reductions.total,
    "ReduceSumSquare": lambda x, axes: reductions.total(functions.power(x, 2), axes),
}


@converts(*_REDUCTIONS)
def reduce(call: Call, x: Operand, axes: Operand | None = None) -> Operand:
    listed = call.get("axes") if axes is None else constant(axes).ravel().tolist()
    if not listed and call.get("noop_with_empty_axes"):
        return mapped(x, lambda node: _REDUCTIONS[call.kind](node, []))
    listed = listed or _from_axis(call, x, 0)
    return _without_axes(call, along(call, x, listed, _REDUCTIONS[call.kind]), listed)


@converts("ArgMax", "ArgMin")
def arg_extreme(call: Call, x: Operand) -> Operand:
    axis, from_end = call.get("axis", 0), call.get("select_last_index")

    def index(node: Node, axes: Axes) -> Node:
        _, found = reductions.top_k(node, axes[0], 1, call.kind == "ArgMax")
        return ops.Affine(-1, node.type.shape[axes[0]] - 1)(found) if from_end else found

    x = rearranged(x, call.batch, lambda numbers: np.flip(numbers, axis)) if from_end else x
    return _without_axes(call, along(call, x, [axis], index, one_axis=True), [axis])


@converts("TopK")
def top_k(call: Call, x: Operand, k: Operand | None = None) -> list[Operand]:
    count = call.get("k") if k is None else int(constant(k).item())

    def part(index: int, node: Node, axes: Axes) -> Node:
        return reductions.top_k(node, axes[0], count, bool(call.get("largest", 1)))[index]

    return [along(call, x, [call.get("axis", -1)], partial(part, n), one_axis=True) for n in (0, 1)]


@converts("Softmax", "LogSoftmax")
def softmax(call: Call, x: Operand) -> Operand:
    # Before opset 13 it took everything from its axis on as one vector.
    axes = [call.get("axis", -1)] if call.opset >= 13 else _from_axis(call, x, call.get("axis", 1))
    return along(call, x, axes, partial(reductions.softmax, log=call.kind == "LogSoftmax"))


@converts("BatchNormalization")
def batch_norm(call: Call, x: Operand, *parameters: Operand) -> Operand:
    is_training = call.get("training_mode") or any(call.proto.output[1:])
    supported(not is_training, "BatchNorm in training mode")
    weight, bias, mean, variance = map(constant, parameters)
    norm = ops.BatchNorm(mean, variance, weight, bias, _epsilon(call))
    if isinstance(x, View) and x.is_tokens and x.numbers.ndim == 2:
        return viewed(real(x.source).then(norm), x.numbers, call.batch)
    return real(x).then(norm)


@converts("LayerNormalization", "RMSNormalization")
def layer_norm(call: Call, x: Operand, scale: Operand, bias: Operand | None = None) -> Operand:
    norm = reductions.rms_norm if call.kind == "RMSNormalization" else reductions.standardize
    axes = _from_axis(call, x, call.get("axis", -1))
    y = along(call, x, axes, partial(norm, epsilon=_epsilon(call)), as_channels=len(axes) == 1)
    y = multiply(call, y, scale)
    return y if bias is None else add(call, y, bias)


@converts("InstanceNormalization")
def instance_norm(call: Call, x: Operand, scale: Operand, bias: Operand) -> Operand:
    axes = _from_axis(call, x, 2)
    if isinstance(x, View) and (groups := _groups_of_source(Lines.of(x, axes, call.batch))):
        normed = mapped(x.source, lambda node: reductions.group_norm(node, groups, _epsilon(call)))
        y = viewed(normed, x.numbers, call.batch)
    else:
        y = along(call, x, axes, partial(reductions.standardize, epsilon=_epsilon(call)))
    scales, shifts = (constant(p).reshape(-1, *[1] * len(axes)) for p in (scale, bias))
    return add(call, multiply(call, y, scales), shifts)


def _groups_of_source(lines: Lines) -> int:
    """PyTorch exports a group norm as an instance norm between reshapes. 0 for any other."""
    source, groups = real(lines.view.source).node.type, len(lines.numbers)
    in_order = np.array_equal(lines.numbers.ravel(), np.arange(source.pixels * source.channels))
    return groups if in_order and source.channels % groups == 0 else 0


@converts("GroupNormalization")
def group_norm(call: Call, x: Operand, scale: Operand, bias: Operand) -> Value:
    y = mapped(x, lambda node: reductions.group_norm(node, call.get("num_groups"), _epsilon(call)))
    # Before opset 21 they had a value for each group.
    scales, shifts = (constant(p).repeat(y.shape[0] // p.shape[0]) for p in (scale, bias))
    return y.then(ops.Affine(scales, shifts))


@converts("LpNormalization")
def lp_normalization(call: Call, x: Operand) -> Operand:
    tiny = float(np.finfo(np.float32).tiny)  # so that zeros stay zeros
    normalize = partial(reductions.normalize, order=call.get("p", 2), epsilon=tiny)
    return along(call, x, [call.get("axis", -1)], normalize)


@converts("LRN")
def local_response_norm(call: Call, x: Operand) -> Value:
    reach = (call.get("size") - 1) // 2, call.get("size") // 2
    settings = call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1.0)
    supported(reach[1] <= LONGEST_REACH, f"a window of over {2 * LONGEST_REACH + 1} channels")
    return mapped(x, lambda node: reductions.local_response_norm(node, reach, *settings))


def _epsilon(call: Call) -> float:
    return call.get("epsilon", 1e-5)


def _from_axis(call: Call, x: Operand, first: int) -> list[int]:
    rank = len(whole_shape(x, call.batch))
    return list(range(counted_from_start([first], rank)[0], rank))


def _without_axes(call: Call, reduced: Operand, axes: Axes) -> Operand:
    if call.get("keepdims", 1):
        return reduced
    return rearranged(reduced, call.batch, lambda numbers: numbers.squeeze(tuple(axes)))
