"""The kernels of the elementwise ops, each on one vector in registers."""

import numpy as np

from qcompile.codegen.kernels.conversions import nearest_integers
from qcompile.codegen.kernels.functions import clip, sigmoid
from qcompile.codegen.kernels.lanes import Lanes
from qcompile.codegen.kernels.registry import elementwise_kernel
from qcompile.codegen.storage.layout import Encoding
from qcompile.codegen.tir import (
    Expr,
    cast,
    dtype_of,
    fence,
    like,
    maximum,
    minimum,
    narrowest,
    select,
    splat,
)
from qcompile.ir import F32, Bits, Int, Node, ops


def product(a: Expr, b: Expr) -> Expr:
    """Rounded on its own. Fused with a later sum, it could move a value across a threshold."""
    return fence(a * b)


@elementwise_kernel(ops.Affine)
def affine(lanes: Lanes, op: ops.Affine, node: Node, x: Expr) -> Expr:
    x = cast(x, "float32")
    x = x if (op.scale == 1).all() else product(x, lanes.parameter(op.scale))
    return x + lanes.parameter(op.shift) if op.shift.any() else x


@elementwise_kernel(ops.Add)
def add(lanes: Lanes, op: ops.Add, node: Node, a: Expr, b: Expr) -> Expr:
    return a + b


@elementwise_kernel(ops.Multiply)
def multiply(lanes: Lanes, op: ops.Multiply, node: Node, a: Expr, b: Expr) -> Expr:
    return product(a, b)


@elementwise_kernel(ops.Clip)
def clipped(lanes: Lanes, op: ops.Clip, node: Node, x: Expr) -> Expr:
    return clip(lanes.k, x, op.lo, op.hi)


@elementwise_kernel(ops.Leaky)
def leaky(lanes: Lanes, op: ops.Leaky, node: Node, x: Expr) -> Expr:
    return select(x < like(x, 0), x * lanes.parameter(op.slope), x)


@elementwise_kernel(ops.Sigmoid)
def logistic(lanes: Lanes, op: ops.Sigmoid, node: Node, x: Expr) -> Expr:
    return sigmoid(lanes.k, x)


@elementwise_kernel(ops.Round)
def rounded(lanes: Lanes, op: ops.Round, node: Node, x: Expr) -> Expr:
    if node.input.type.element == F32:
        x = nearest_integers(lanes.k, lanes.step.isa, x, op.lo, op.hi, _may_overflow(node.input))
    x = lanes.unclamped[node] = lanes.k.let(x)
    return minimum(maximum(x, like(x, op.lo)), like(x, op.hi)) - op.lo


@elementwise_kernel(ops.Rescale)
def rescale(lanes: Lanes, op: ops.Rescale, node: Node, x: Expr) -> Expr:
    source = node.input.type.element
    assert isinstance(source, Int)
    largest = max(-source.lo, source.hi) * int(np.abs(op.multiplier).max()) + 2**op.shift
    dtype = "int32" if largest < 2**31 else "int64"
    x = lanes.k.let(cast(x, dtype) * cast(lanes.parameter(op.multiplier), dtype))
    if op.shift:
        is_odd = (x >> like(x, op.shift)) & like(x, 1)
        x = (x + like(x, 2 ** (op.shift - 1) - 1) + is_odd) >> like(x, op.shift)
    x = lanes.k.let(cast(x, "int32") + lanes.parameter(op.offset))
    least, most = op.unclipped_range(node.input.type)
    x = maximum(x, like(x, op.lo)) if least < op.lo else x
    return minimum(x, like(x, op.hi)) if most > op.hi else x


def _may_overflow(node: Node) -> bool:
    """Whether a float can be too large for an int32. A scaled integer seldom can."""
    if not (isinstance(node.op, ops.Affine) and isinstance(sums := node.input.type.element, Int)):
        return True
    largest = max(-sums.lo, sums.hi) * float(np.abs(node.op.scale).max())
    return largest + float(np.abs(node.op.shift).max()) >= 2**30


@elementwise_kernel(ops.Threshold)
def threshold(lanes: Lanes, op: ops.Threshold, node: Node, x: Expr) -> Expr:
    k = lanes.k
    if (op.sign < 0).any():
        x = k.let(select(lanes.parameter(op.sign) < 0, like(x, 0) - x, x))
    # Short lanes halve the comparisons, which repays narrowing if there are several.
    is_short = Encoding.plain(node.input.type).dtype == "int16" and narrowest(op.cuts).itemsize < 4
    dtype = "int16" if is_short and op.cuts.shape[1] > 1 else "int32"
    x = k.let(cast(x, dtype)) if dtype == "int16" else x
    code = k.variable(splat(0, lanes.width, dtype))
    with k.loop(op.cuts.shape[1]) as cut:
        code.value += cast(x >= cast(lanes.parameter(op.cuts, cut), dtype_of(x)), dtype)
    return cast(code.value, "int32")


@elementwise_kernel(ops.Decode)
def decode(lanes: Lanes, op: ops.Decode, node: Node, code: Expr) -> Expr:
    levels = np.array(node.input.type.levels)
    rises = np.diff(levels)
    if (rises == rises[0]).all():
        return code * int(rises[0]) + int(levels[0])
    level = lanes.k.variable(like(code, int(levels[0])))
    with lanes.k.loop(len(rises)) as index:
        level.value = select(code > index, lanes.parameter(levels[None, 1:], index), level.value)
    return level.value


@elementwise_kernel(ops.Pack)
def pack(lanes: Lanes, op: ops.Pack, node: Node, code: Expr) -> list[Expr]:
    """A plane is set from some code on, or else is one of the code's binary digits."""
    return [
        code >= int(plane.argmax())
        if (np.diff(plane) >= 0).all()
        else (code & like(code, 1 << n)) > 0
        for n, plane in enumerate(Bits(node.type.levels).planes.bits.T)
    ]
