"""`Resize` and `Upsample`."""

from collections.abc import Callable
from math import ceil

import numpy as np

from qcompile.errors import look_up
from qcompile.frontend.decompositions.movement import select, swap_axes
from qcompile.frontend.decompositions.reductions import CHANNELS
from qcompile.frontend.decompositions.resampling import Taps, resample
from qcompile.frontend.onnx.axes import shaped_like
from qcompile.frontend.onnx.call import Call, converts
from qcompile.frontend.onnx.tensors import Operand, constant, moved, real
from qcompile.frontend.torch.value import supported
from qcompile.ir import Array
from qcompile.ir.types import LONGEST_SIDE

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADII = {"linear": 1, "bilinear": 1, "cubic": 2}


@converts("Resize", "Upsample")
def resize(call: Call, x: Operand, *rest: Operand | None) -> Operand:
    value = real(x)
    lengths = value.node.type.shape
    # By the IR's axis: where in the input each output lies, and the scale.
    changed: dict[int, tuple[Array, float]] = {}
    for axis, (count, scale) in _targets(call, (call.batch, *value.shape), rest).items():
        supported(0 < count <= LONGEST_SIDE, f"resizing to {count:,} pixels")
        if scale != 1:
            length = lengths[value.ir_axis(axis)]
            changed[value.ir_axis(axis)] = _positions(call, length, count, scale), scale

    if call.get("mode", "nearest") == "nearest":
        picks = [
            _nearest(call, *changed[axis]).clip(0, n - 1) if axis in changed else np.arange(n)
            for axis, n in enumerate(lengths)
        ]
        return moved(x, lambda source: shaped_like(source, select(source.node, *picks)))
    taps = {axis: _taps(call, lengths[axis], *changed[axis]) for axis in changed}
    node = resample(value.node, taps.get(0), taps.get(1)) if taps.keys() & {0, 1} else value.node
    if CHANNELS in taps:
        node = swap_axes(resample(swap_axes(node, 0, CHANNELS), taps[CHANNELS]), 0, CHANNELS)
    return shaped_like(value, node)


def _is_old(call: Call) -> bool:
    """Before opset 11 there was no choice of coordinates or of rounding."""
    return call.kind == "Upsample" or call.opset < 11


def _targets(
    call: Call, shape: tuple[int, ...], rest: tuple[Operand | None, ...]
) -> dict[int, tuple[int, float]]:
    """For each axis that the node names, its new length and its scale."""
    *_, given = (constant(p) for p in rest if p is not None and constant(p).size)
    axes = [axis % len(shape) for axis in call.get("axes", range(len(shape)))]
    lengths = np.array([shape[axis] for axis in axes])
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    if given.dtype.kind != "i":
        counts, scales = lengths.astype(np.float32) * given, given
    elif policy == "stretch":
        counts, scales = given, given / lengths
    else:
        scale = (given / lengths).min() if policy == "not_larger" else (given / lengths).max()
        counts, scales = np.floor(scale * lengths + 0.5), np.full(len(axes), scale)
    return {a: (int(n), float(s)) for a, n, s in zip(axes, counts, scales, strict=True)}


def _positions(call: Call, length: int, count: int, scale: float) -> Array:
    """In float32, as runtimes work them out, since nearest pixels are often at a tie."""
    mode = "asymmetric" if _is_old(call) else call.get("coordinate_transformation_mode")
    supported(mode != "tf_crop_and_resize", "cropping while resizing")
    supported(
        mode != "align_corners" or abs(length * scale - count) < 1e-3,
        "aligning corners at a scale that gives a fraction of a pixel, where runtimes differ,",
    )
    index, factor = np.arange(count, dtype=np.float32), np.float32(scale)
    centred = (index + 0.5) / factor - 0.5
    positions = {
        "asymmetric": index / factor,
        "half_pixel": centred,
        "half_pixel_symmetric": centred + length / 2 * (1 - count / (length * scale)),
        "pytorch_half_pixel": centred * (count > 1),
        "tf_half_pixel_for_nn": (index + 0.5) / factor,
        "align_corners": index * (length - 1) / max(1, count - 1),
    }
    return look_up("coordinate transformation", mode or "half_pixel", positions)


def _nearest(call: Call, positions: Array, scale: float) -> Array:
    old_mode = "floor" if scale >= 1 else "ceil"
    mode = old_mode if _is_old(call) else call.get("nearest_mode", "round_prefer_floor")
    return look_up("nearest_mode", mode, _NEAREST)(positions).astype(int)


def _taps(call: Call, length: int, positions: Array, scale: float) -> Taps:
    radius = look_up("resizing mode", call.get("mode"), _RADII)
    narrowing = min(scale, 1) if call.get("antialias") else 1
    reach = ceil(radius / narrowing)
    indices = np.floor(positions).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(indices - positions[:, None]) * narrowing
    if radius == 1:
        weights = np.maximum(1 - distance, 0)
    else:
        a = call.get("cubic_coeff_a", -0.75)
        near, far = (np.polyval(p, distance) for p in ([a + 2, -a - 3, 0, 1], [1, -5, 8, -4]))
        weights = np.select([distance <= 1, distance < 2], [near, a * far])
    if call.get("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < length))
    return indices.clip(0, length - 1), weights / weights.sum(axis=1, keepdims=True)
