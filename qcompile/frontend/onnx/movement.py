"""Ops that pick, reorder, join and pad."""

from collections.abc import Callable
from math import prod

import numpy as np

from qcompile.errors import look_up
from qcompile.frontend.onnx.tensors import Call, Operand, constant, converts, moved, real
from qcompile.frontend.torch.converters import movement
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array

REARRANGEMENTS = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather"),
    *("DepthToSpace", "SpaceToDepth", "Expand", "Tile"),
}
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@converts(*REARRANGEMENTS)
def rearrange(call: Call, x: Operand, *rest: Operand | None) -> list[Operand]:
    """Runs the op on the elements' own numbers, and reads where they went."""
    arguments = (None if other is None else constant(other) for other in rest)
    return [_picked(call, x, numbers) for numbers in call.evaluate(_numbers(call, x), *arguments)]


def _numbers(call: Call, x: Operand) -> Array:
    return np.arange(call.batch * prod(real(x).shape)).reshape(call.batch, *x.shape)


def _picked(call: Call, x: Operand, numbers: Array) -> Operand:
    size = prod(x.shape)
    within = (
        numbers.shape[:1] == (call.batch,) and (numbers.T // size == np.arange(call.batch)).all()
    )
    supported(within and (numbers % size == numbers[:1]).all(), "moving or mixing the batch")
    if np.array_equal(numbers[0].ravel(), np.arange(size)):
        return moved(x, lambda value: value.reshaped(numbers.shape[1:]))
    return moved(x, lambda value: Value(movement.gather(value, numbers[:1]), numbers.shape[1:]))


@converts("Resize", "Upsample")
def resize(call: Call, x: Operand, *rest: Operand | None) -> Operand:
    supported(call.get("mode", "nearest") == "nearest", f"{call.get('mode')} resizing")
    supported(
        call.get("keep_aspect_ratio_policy", "stretch") == "stretch", "keeping the aspect ratio"
    )
    old = call.proto.op_type == "Upsample" or call.opset < 11
    *_, given = (constant(other) for other in rest if other is not None and constant(other).size)
    transformation = (
        "asymmetric" if old else call.get("coordinate_transformation_mode", "half_pixel")
    )
    numbers = _numbers(call, x)
    for axis, wanted in zip(call.get("axes", range(numbers.ndim)), given, strict=True):
        length, is_size = numbers.shape[axis], given.dtype.kind == "i"
        count, scale = (
            (int(wanted), np.float32(wanted / length))
            if is_size
            else (int(length * wanted), wanted)
        )
        index = np.arange(count, dtype=np.float32)
        centred = (index + 0.5) / scale - 0.5
        sources = {
            "asymmetric": index / scale,
            "half_pixel": centred,
            "pytorch_half_pixel": centred * (count > 1),
            "align_corners": index * (length - 1) / max(1, count - 1),
        }
        mode = (
            ("floor" if scale >= 1 else "ceil")
            if old
            else call.get("nearest_mode", "round_prefer_floor")
        )
        nearest = look_up("nearest_mode", mode, _NEAREST)(
            look_up("transformation", transformation, sources)
        )
        numbers = numbers.take(nearest.astype(int), axis, mode="clip")
    return _picked(call, x, numbers)


@converts("Concat")
def concat(call: Call, *parts: Operand) -> Value:
    values = list(map(real, parts))
    axis, shape = call.get("axis") % values[0].rank, list(parts[0].shape)
    node = movement.cat(values, axis)
    shape[axis - 1] = sum(part.shape[axis - 1] for part in parts)
    return Value(node, tuple(shape))


@converts("Pad")
def pad(
    call: Call,
    x: Operand,
    pads: Operand | None = None,
    fill: Operand | None = None,
    axes: Operand | None = None,
) -> Value:
    value = real(x)
    amounts = np.zeros((value.rank, 2), int)
    listed = np.array(call.get("pads")) if pads is None else constant(pads)
    amounts[slice(None) if axes is None else constant(axes)] = listed.reshape(2, -1).T
    modes = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    mode = look_up("padding mode", call.get("mode", "constant"), modes)
    supported(mode == "constant" or not amounts[:2].any(), f"{mode} padding of channels")
    number = call.get("value", 0.0) if fill is None else constant(fill).sum()
    node = movement.pad(value, amounts[::-1].ravel().tolist(), mode, number)
    return Value(node, tuple((x.shape + amounts[1:].sum(1)).tolist()))
