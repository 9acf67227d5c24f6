"""Ops that pick, reorder, join and pad."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from qcompile.errors import look_up
from qcompile.frontend.decompositions.movement import select
from qcompile.frontend.onnx.axes import counted_from_start, shaped_like
from qcompile.frontend.onnx.call import Call, converts
from qcompile.frontend.onnx.pointwise import constant_node, one_sample
from qcompile.frontend.onnx.tensors import (
    Operand,
    ShapeMismatch,
    View,
    as_view,
    constant,
    lacks_batch,
    moved,
    real,
    rearranged,
    varies,
    viewed,
    whole_shape,
    with_batch,
    without_batch,
)
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, ops
from qcompile.ir.types import LONGEST_SIDE, MOST_VALUES

REARRANGEMENTS = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather"),
    *("DepthToSpace", "SpaceToDepth", "Expand", "Tile"),
}
ENDLESS = 2**31 - 1  # exporters write at least this for a slice that runs to the end


@converts(*REARRANGEMENTS)
def rearrange(call: Call, x: Operand, *rest: Operand | None) -> list[Operand]:
    """Runs the op on the elements' own numbers, and reads where they went."""
    supported(not any(map(varies, rest)), "indexing by a tensor that depends on the input")
    view, arguments = as_view(x, call.batch), [p if p is None else constant(p) for p in rest]
    if call.kind == "Slice" and call.any_batch:
        _check_takes_any_batch(call, view.numbers, prod(view.source.shape), *arguments)
    results = evaluate_move(call, view.numbers, *arguments)
    return [viewed(view.source, numbers, call.batch) for numbers in results]


def evaluate_move(call: Call, x: Any, *arguments: Array | None) -> list[Array]:
    try:
        return call.evaluate(x, *arguments)
    except (ValueError, IndexError, RuntimeError, TypeError):
        given = "".join(f" with {p.tolist()}" for p in arguments if p is not None and p.size < 9)
        raise ShapeMismatch(f"it does not fit a tensor of shape {np.shape(x)}{given}") from None


def _check_takes_any_batch(call: Call, numbers: Array, sample_size: int, *arguments: Any) -> None:
    """`x[:8]` leaves a small batch whole, so the numbers do not show that it cuts a large one."""
    stated = call.get("starts"), call.get("ends"), call.get("axes")
    given: Any = (*arguments, None)[:3] if arguments else stated
    starts, ends, axes = given
    for start, end, axis in zip(
        starts, ends, range(len(starts)) if axes is None else axes, strict=True
    ):
        length, samples = numbers.shape[axis], numbers // sample_size
        if np.diff(samples, axis=axis).any():
            is_whole = (start == 0 or start <= -ENDLESS) and (end == length or end >= ENDLESS)
            supported(is_whole, "moving or mixing the batch")


def check_growth(call: Call, inputs: list[Any]) -> None:
    """A few bytes can ask these ops for any amount of memory."""
    size = 0.0
    if call.kind == "ConstantOfShape":
        size = np.prod(constant(inputs[0]), dtype=float)
    elif call.kind in ("Expand", "Tile"):
        present, wanted = whole_shape(inputs[0], call.batch), constant(inputs[1]).astype(float)
        rank = max(len(present), len(wanted))
        pair = [np.pad(s, (rank - len(s), 0), constant_values=1) for s in (present, wanted)]
        size = np.prod(pair if call.kind == "Tile" else np.maximum(*pair), dtype=float)
    elif call.kind == "Gather" and not varies(inputs[1]):
        present = whole_shape(inputs[0], call.batch)
        size = prod(present) / max(1, present[call.get("axis", 0)]) * prod(inputs[1].shape)
    elif call.kind == "Range":
        start, stop, step = (float(constant(x).item()) for x in inputs)
        size = (stop - start) / step
    supported(size <= MOST_VALUES, f"a tensor of over {MOST_VALUES:,} values")


@converts("Concat")
def concat(call: Call, *parts: Operand) -> Operand:
    rank = len(whole_shape(parts[0], call.batch))
    (axis,) = counted_from_start([call.get("axis")], rank)
    if call.batch == 1 and (not axis or any(map(lacks_batch, parts))):
        return without_batch(_joined(call, [with_batch(part, rank) for part in parts], axis + 1))
    if any(isinstance(part, View) and part.is_tokens for part in parts):
        return _joined_tokens(call, parts, axis, rank)
    return _joined(call, parts, axis)


def _joined_tokens(call: Call, parts: Sequence[Operand], axis: int, rank: int) -> Operand:
    """They keep their features as channels, as when a class token joins the patches."""
    turn = partial(np.moveaxis, source=-1, destination=1)
    turned = [rearranged(x, call.batch, turn) if varies(x) else turn(constant(x)) for x in parts]
    joined = _joined(call, turned, axis and (1 if axis == rank - 1 else axis + 1))
    return rearranged(joined, call.batch, lambda numbers: np.moveaxis(numbers, 1, -1))


def _joined(call: Call, parts: Sequence[Operand], axis: int) -> Operand:
    shapes = [whole_shape(part, call.batch) for part in parts]
    parts = tuple(part for part, shape in zip(parts, shapes, strict=True) if shape[axis])
    if len(parts) == 1:
        return parts[0]
    supported(axis, "joining tensors along the batch")
    if len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ShapeMismatch(f"cannot join tensors of shapes {' and '.join(map(str, shapes))}")
    values = [real(x) if varies(x) else _constant_value(constant(x)) for x in parts]
    shape = list(values[0].shape)
    shape[axis - 1] = sum(value.shape[axis - 1] for value in values)
    if 2 < axis < len(shape):  # the IR's rows stand for several axes, and this is not the first
        before, after = prod(shape[: axis - 1]), prod(shape[axis:])
        nodes = [x.reshaped((before, x.shape[axis - 1], after)).node for x in values]
        return Value(ops.Concat(0)(*nodes), ()).reshaped(tuple(shape))
    along = 2 if axis == 1 else 1 if axis == len(shape) else 0
    return Value(ops.Concat(along)(*(value.node for value in values)), tuple(shape))


def _constant_value(values: Array) -> Value:
    return Value(constant_node(one_sample(values, values.ndim)), values.shape[1:])


@converts("Pad")
def pad(
    call: Call,
    x: Operand,
    pads: Operand | None = None,
    fill: Operand | None = None,
    axes: Operand | None = None,
) -> Operand:
    shape = whole_shape(x, call.batch)
    amounts = np.zeros((len(shape), 2), int)
    listed = np.array(call.get("pads")) if pads is None else constant(pads)
    amounts[slice(None) if axes is None else constant(axes)] = listed.reshape(2, -1).T
    supported(not amounts[0].any(), "padding the batch")
    supported(amounts.max() <= LONGEST_SIDE, f"padding of over {LONGEST_SIDE:,}")
    if amounts.min() < 0:
        kept = [slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(shape, amounts, strict=True)]
        x, amounts = rearranged(x, call.batch, lambda numbers: numbers[*kept]), amounts.clip(0)
    if not amounts.any():
        return x

    value = real(x)
    by_axis = np.zeros((3, 2), int)
    by_axis[[value.ir_axis(axis) for axis in range(1, value.rank)]] = amounts[1:]
    modes = {mode: mode for mode in ("constant", "reflect", "edge", "wrap")}
    mode: Any = look_up("padding mode", call.get("mode", "constant"), modes)
    if mode == "constant":
        number = call.get("value", 0.0) if fill is None else constant(fill).sum()
        padding = tuple((before, after) for before, after in by_axis.tolist())
        return shaped_like(value, ops.Pad(padding, float(number))(value.node))
    sizes = value.node.type.shape
    picks = [np.pad(np.arange(n), pair, mode) for n, pair in zip(sizes, by_axis, strict=True)]
    return moved(x, lambda source: shaped_like(source, select(source.node, *picks)))
