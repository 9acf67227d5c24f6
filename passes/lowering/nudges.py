"""Finds integer channels that shift one another, which one kernel can do edge by edge."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir import Int, Node, Shared, Window, match, ops
from qcompile.passes.manager import LoweringPass

SHORT = 2**15 - 1  # the kernel works in int16


@dataclass(frozen=True)
class FuseNudges(LoweringPass):
    """x + conv1x1(decode(threshold(x))) -> nudge(x), and likewise for further such terms"""

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not (isinstance(node.op, ops.Add) and isinstance(node.type.element, Int)):
            return None
        so_far, term = node.inputs
        chain = match(term, ops.Conv, ops.Decode, ops.Threshold)
        if not chain or any(map(shared, chain)) or not (nudge := _as_nudge(term, chain[-1])):
            return None
        x = chain[-1].input
        if isinstance(so_far.op, ops.Nudge) and so_far.input is x and not shared(so_far):
            nudge = _joined(so_far.op, nudge)
        elif so_far is not x:
            return None
        fused = nudge(x, name=x.name)
        sums = fused.type.element
        assert isinstance(sums, Int)
        return fused if max(-sums.lo, sums.hi) < SHORT else None


def _as_nudge(mix: Node, codes: Node) -> ops.Nudge | None:
    conv, stairs = mix.op, codes.op
    assert isinstance(conv, ops.Conv) and isinstance(stairs, ops.Threshold)
    is_pointwise = conv.window == Window() and conv.groups == 1
    is_shared_staircase = len(stairs.cuts) == 1 and stairs.is_rising
    if not (is_pointwise and is_shared_staircase and mix.type.shape == codes.type.shape):
        return None
    if stairs.cuts.dtype != np.int32 or (np.diff(stairs.levels) != 1).any():
        return None
    weights = conv.values[:, 0, 0].T
    sources, targets = weights.nonzero()
    edges = np.stack([np.zeros_like(sources), sources, targets, weights[sources, targets]], 1)
    floors = np.array(stairs.levels[:1], np.int32)
    return ops.Nudge(stairs.cuts.clip(-SHORT, SHORT), floors, edges.astype(np.int32))


def _joined(first: ops.Nudge, second: ops.Nudge) -> ops.Nudge:
    longest = max(first.cuts.shape[1], second.cuts.shape[1])
    cuts = [
        np.pad(op.cuts, [(0, 0), (0, longest - op.cuts.shape[1])], constant_values=SHORT)
        for op in (first, second)
    ]
    renumbered = second.edges + np.array([len(first.cuts), 0, 0, 0], np.int32)
    return ops.Nudge(
        np.vstack(cuts),
        np.append(first.floors, second.floors),
        np.vstack([first.edges, renumbered]),
    )
