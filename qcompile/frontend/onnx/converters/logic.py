"""Comparisons, `Sign` and `Where`. A truth value is the float 0 or 1."""

import numpy as np

from qcompile.frontend.decompositions import functions
from qcompile.frontend.onnx.call import Call, converts
from qcompile.frontend.onnx.converters.staircases import scaled, staircase
from qcompile.frontend.onnx.pointwise import combined, per_channel, pointwise, result_shape
from qcompile.frontend.onnx.tensors import (
    Coded,
    Operand,
    View,
    constant,
    mapped,
    real,
    varies,
    whole_shape,
)
from qcompile.frontend.torch.value import Value
from qcompile.ir import Node, match, ops

_DIRECTIONS = {"Greater": 1, "GreaterOrEqual": 1, "Less": -1, "LessOrEqual": -1}
COMPARISONS = {*_DIRECTIONS, "Equal"}


@converts(*_DIRECTIONS)
@pointwise
def compare(call: Call, a: Operand, b: Operand) -> Coded:
    return _beyond(call, a, b, _DIRECTIONS[call.kind], call.kind.endswith("OrEqual"))


def _beyond(call: Call, a: Operand, b: Operand, direction: int, or_equal: bool) -> Coded:
    """Whether `a` is above `b`, or with a direction of -1 below it."""
    if not varies(a):
        a, b, direction = b, a, -direction
    bound = per_channel(b, a.shape) if result_shape(call, a, b) == a.shape else None
    if bound is None:
        a, bound = combined(call, functions.subtract, a, b), np.zeros(1, np.float32)
    cuts = direction * bound if or_equal else np.nextafter(direction * bound, np.float32(np.inf))
    return Coded(real(a).then(ops.Threshold(cuts[:, None], (0, 1), np.array([direction], np.int8))))


@converts("Equal")
@pointwise
def equal(call: Call, a: Operand, b: Operand) -> Value:
    return combined(call, ops.Multiply(), *(_beyond(call, a, b, side, True) for side in (1, -1)))


@pointwise
def is_nonzero(call: Call, x: Operand) -> Value:
    return mapped(equal(call, x, np.zeros(())), ops.Affine(-1, 1))


@converts("IsNaN")
def is_nan(call: Call, x: Operand) -> Operand:
    """PyTorch guards attention with it, in case a mask hides every key."""
    if _is_softmax_of_fixed_mask(real(x.source if isinstance(x, View) else x).node):
        return np.zeros(whole_shape(x, call.batch), bool)
    return _is_unordered(call, x)


def _is_softmax_of_fixed_mask(node: Node) -> bool:
    """With some key in every row that the mask does not hide."""
    chain = match(node, ops.Softmax, ops.Add)
    mask = chain[1].inputs[1].op if chain else None
    return isinstance(mask, ops.Constant) and bool(np.isfinite(mask.values.max(axis=-1)).all())


@pointwise
def _is_unordered(call: Call, x: Operand) -> Value:
    sides = (_beyond(call, x, np.zeros(()), side, True) for side in (1, -1))
    return mapped(combined(call, ops.Maximum(), *sides), ops.Affine(-1, 1))


@converts("Not")
@pointwise
def negation(call: Call, x: Operand) -> Value:
    return mapped(x, ops.Affine(-1, 1))


@converts("And", "Or", "Xor")
@pointwise
def connective(call: Call, a: Operand, b: Operand) -> Value:
    def differ(x: Node, y: Node) -> Node:
        return functions.absolute(functions.subtract(x, y))

    function = {"And": ops.Multiply(), "Or": ops.Maximum()}.get(call.kind, differ)
    return combined(call, function, a, b)


@converts("Sign")
@pointwise
def sign(call: Call, x: Operand) -> Coded:
    """ONNX's gives 0 for 0, so it has three levels."""
    return Coded(staircase(real(x), np.sign, (-1, 0, 1)))


@converts("Where")
def where(call: Call, condition: Operand, yes: Operand, no: Operand) -> Operand:
    shapes = [whole_shape(x, call.batch) for x in (condition, yes, no)]
    is_never = not varies(condition) and not constant(condition).any()
    if is_never and varies(no) and np.broadcast_shapes(*shapes) == shapes[2]:
        return no
    return _choose(call, condition, yes, no)


@pointwise
def _choose(call: Call, condition: Operand, yes: Operand, no: Operand) -> Operand:
    same_shape = result_shape(call, condition, yes, no) == condition.shape
    if isinstance(condition, Coded) and same_shape and not (varies(yes) or varies(no)):
        ones, zeros = np.unique(constant(yes)).astype(float), np.unique(constant(no)).astype(float)
        if ones.size == zeros.size == 1 and _steps_exactly(zeros[0], ones[0]):
            return scaled(condition.codes, ones - zeros, zeros)
    return combined(call, ops.Select(), condition, yes, no)


def _steps_exactly(start: float, end: float) -> bool:
    """True if an affine of 0 and 1 gives these two floats."""
    with np.errstate(all="ignore"):
        step = np.float32(end - start)
        return bool(np.isfinite(step) and step + np.float32(start) == np.float32(end))
