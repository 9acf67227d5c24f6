"""Spares a dense layer the flatten before it."""

from dataclasses import dataclass, replace

import numpy as np

from qcompile.ir import Array, Codebook, Node, Shared, Window, ops
from qcompile.passes.lowering.chains import replay
from qcompile.passes.manager import LoweringPass


@dataclass(frozen=True)
class AbsorbFlatten(LoweringPass):
    """dense(reshape(x)) -> a convolution whose window is the whole of x

    The weights are reordered instead of the data. A map of few channels keeps its reshape, since
    kernels read whole words of channels.
    """

    least_channels: int = 16

    def rule(self, node: Node, shared: Shared) -> Node | None:
        conv = node.op
        if not isinstance(conv, ops.Conv) or conv.window != Window() or conv.groups != 1:
            return None
        between: list[Node] = []
        flat = node.input
        while isinstance(flat.op, ops.Decode) or _is_cast(flat):
            between.insert(0, flat)
            flat = flat.input
        if not isinstance(flat.op, ops.Reshape) or flat.type.pixels != 1:
            return None
        height, width, channels = flat.input.type.shape
        if channels < self.least_channels:
            return None

        def unflatten(weight: Array) -> Array:
            planar = weight.reshape(-1, channels, height, width)
            return np.ascontiguousarray(planar.transpose(0, 2, 3, 1))

        weight = conv.weight
        if isinstance(weight, Codebook):
            weight = Codebook(unflatten(weight.indices), weight.levels)
        else:
            weight = unflatten(weight)
        whole = ops.Conv(weight, Window((height, width)))
        return replace(node, op=whole, inputs=(replay(between, flat.input),))


def _is_cast(node: Node) -> bool:
    return isinstance(node.op, ops.Affine) and node.op.scale.size == node.op.shift.size == 1
