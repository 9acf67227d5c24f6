"""Finds the layer norms that a model or an exporter has written out in means and roots."""

from dataclasses import dataclass
from math import isclose

from qcompile.ir import Node, Shared, match, ops
from qcompile.passes.manager import LoweringPass


@dataclass(frozen=True)
class FuseLayerNorm(LoweringPass):
    """(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon) over channels -> standardize(x)"""

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not isinstance(node.op, ops.Divide | ops.Multiply):
            return None
        centred, root = node.inputs
        if isinstance(node.op, ops.Multiply):
            if not (match(root, ops.Divide, ops.Constant) and _is_one(root.input)):
                return None
            root = root.inputs[1]
        if not (isinstance(root.op, ops.Sqrt) and (x := _before_centring(centred))):
            return None
        squares, factor, epsilon = _scaled_mean(root.input)
        if not (squares and isinstance(squares.op, ops.Multiply) and _is_near(factor, 1)):
            return None
        if epsilon <= 0 or any(_before_centring(each) is not x for each in squares.inputs):
            return None
        return ops.Standardize(epsilon)(x)


def _is_one(constant: Node) -> bool:
    assert isinstance(constant.op, ops.Constant)
    return constant.op.values.size == 1 and constant.op.values.item() == 1


def _before_centring(node: Node) -> Node | None:
    """`x`, for `x - mean(x)`."""
    if not isinstance(node.op, ops.Add):
        return None
    x, factor, shift = _scaled_mean(node.inputs[1])
    return x if x is node.input and _is_near(factor, -1) and not shift else None


def _scaled_mean(node: Node) -> tuple[Node | None, float, float]:
    """`x`, `factor` and `shift`, for `mean(x) * factor + shift`."""
    factor, shift = 1.0, 0.0
    while isinstance(op := node.op, ops.Affine) and op.scale.size == op.shift.size == 1:
        factor, shift = factor * op.scale.item(), shift + factor * op.shift.item()
        node = node.input
    if not isinstance(node.op, ops.SumChannels):
        return None, factor, shift
    return node.input, factor * node.input.type.channels, shift


def _is_near(a: float, b: float) -> bool:
    return isclose(a, b, rel_tol=1e-6)
