"""Spares concatenations their copies of floats.

A concatenation's kernel reads its parts where they lie, and the ops that follow it run on each
vector as it is read. What is left to do here is to keep a joined tensor from being stored for the
sake of another, and to join codes where floats would be four times the size.
"""

from dataclasses import dataclass, replace

import numpy as np

from qcompile.ir import Node, Op, Shared, ops
from qcompile.passes.lowering.chains import QUANTIZERS, chain_to, is_monotonic
from qcompile.passes.manager import LoweringPass

MOST_QUANTIZED_PARTS = 4  # networks that join more join each part many times, for other quantizers


@dataclass(frozen=True)
class SimplifyConcats(LoweringPass):
    """concat(concat(a, b), c) -> concat(a, b, c), and a quantizer after one moves to its parts"""

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if _joins_channels(node):
            parts = (x.inputs if _joins_channels(x) else (x,) for x in node.inputs)
            return node.on(*(part for group in parts for part in group))
        if not isinstance(node.op, QUANTIZERS):
            return None
        chain = chain_to(
            node, lambda n: is_monotonic(n) and not shared(n) and n.type == node.input.type
        )
        joined = chain[0].input
        if not _joins_channels(joined) or shared(joined):
            return None
        if len(joined.inputs) > MOST_QUANTIZED_PARTS:
            return None
        quantized, first = [], 0
        for part in joined.inputs:
            channels = slice(first, first := first + part.type.channels)
            for link in chain:
                part = replace(link, op=_for_channels(link.op, channels), inputs=(part,))
            quantized.append(part)
        return joined.on(*quantized)


def _joins_channels(node: Node) -> bool:
    return isinstance(node.op, ops.Concat) and node.op.axis == 2


def _for_channels(op: Op, channels: slice) -> Op:
    """An elementwise op, cut down to some of its channels."""
    arrays = {k: v for k, v in vars(op).items() if isinstance(v, np.ndarray) and len(v) > 1}
    return replace(op, **{name: values[channels] for name, values in arrays.items()})  # type: ignore[type-var]
