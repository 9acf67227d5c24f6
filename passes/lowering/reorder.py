"""Moves pools and reshapes out from between an integer sum and its threshold."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir import F32, Int, Node, Shared, ops
from qcompile.passes.lowering.chains import QUANTIZERS, chain_to, is_monotonic, is_rising, replay
from qcompile.passes.manager import LoweringPass


@dataclass(frozen=True)
class HoistQuantizers(LoweringPass):
    """threshold(maxpool(x)) -> maxpool(threshold(x)), and likewise across reshapes and resizes

    Affines and clips before the threshold move with it. They cross a maximum only if they rise in
    every channel, and a reshape only if they treat all channels alike.
    """

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not isinstance(node.op, QUANTIZERS):
            return None
        chain = chain_to(
            node, lambda n: is_monotonic(n) and not shared(n) and n.type == node.input.type
        )
        mover = chain[0].input
        if shared(mover) or not _commutes(chain, mover):
            return None
        hoisted = replay(chain, mover.input)
        return mover.on(self.rule(hoisted, shared) or hoisted)


def _commutes(chain: list[Node], mover: Node) -> bool:
    if isinstance(mover.op, ops.Reshape):
        arrays = [v for node in chain for v in vars(node.op).values() if isinstance(v, np.ndarray)]
        return all(len(array) == 1 for array in arrays)
    if isinstance(mover.op, ops.Resize):
        return mover.type.pixels >= mover.input.type.pixels
    return _takes_maximum(mover) and all(map(is_rising, chain))


def _takes_maximum(node: Node) -> bool:
    return isinstance(node.op, ops.Pooling) and not node.op.averages


@dataclass(frozen=True)
class SinkAffines(LoweringPass):
    """maxpool(clip(affine(integers))) -> clip(affine(maxpool(integers))), if every channel rises"""

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not _takes_maximum(node) or node.type.element != F32:
            return None
        chain = chain_to(node, lambda n: is_rising(n) and not shared(n) and n.type.element == F32)[
            :-1
        ]
        if not chain or not isinstance(chain[0].input.type.element, Int):
            return None
        return (
            replay(chain, node.on(chain[0].input))
            if node.type.pixels <= node.input.type.pixels
            else None
        )
