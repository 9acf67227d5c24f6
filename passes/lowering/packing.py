"""Chooses, for each layer, between bits and bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf

from qcompile.ir import Codebook, Node, Shared, ops
from qcompile.passes.manager import LoweringPass

Estimate = Callable[[Node], float]
"""A convolution's cost on the target, or infinity if no kernel there can run it."""


@dataclass(frozen=True)
class PackBits(LoweringPass):
    """conv(decode(codes)) -> bitconv(pack(codes)), if it is binary or `estimate` favours that

    Every other convolution gets a note that says why it does not run on popcounts.
    """

    estimate: Estimate

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not isinstance(conv := node.op, ops.Conv):
            return None
        if not isinstance(node.input.op, ops.Decode):
            return replace(node, note=_why_real(conv, node.input))
        codes = node.input.input
        bitconv = ops.BitConv(conv.weight, conv.window, conv.groups)
        packed = bitconv(ops.Pack()(codes), name=node.name)
        takes_signs = len(codes.type.levels) == 2 or codes.type.levels == (-1, 0, 1)
        if conv.weight_bits == 1 and takes_signs:
            return packed
        ratio = self.estimate(packed) / self.estimate(node)
        if ratio <= 1:
            return packed
        if ratio == inf:
            return replace(node, note="it has too many bit planes for popcounts")
        return replace(node, note=f"popcounts over its bit planes would cost {ratio:.2f}x as much")


def _why_real(conv: ops.Conv, x: Node) -> str:
    if isinstance(conv.weight, Codebook):
        return "its activations are not quantized"
    from_codes = isinstance(x.op, ops.Affine) and isinstance(x.input.op, ops.Decode)
    return "its weights are not quantized" if from_codes else "it is not quantized"
