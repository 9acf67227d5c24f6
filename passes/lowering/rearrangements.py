"""Makes the ops that only move elements fewer, and takes other ops out from behind them."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from qcompile.ir import Array, Node, Shared, ops
from qcompile.ir.interpreter import evaluate
from qcompile.passes.lowering.chains import chain_to
from qcompile.passes.manager import LoweringPass

MOVES = (ops.Rearrange, ops.Reshape, ops.Take)


@dataclass(frozen=True)
class MergeMoves(LoweringPass):
    """reshape(rearrange(take(x))) and the like -> one op, or none if every element ends in place"""

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not (isinstance(node.op, MOVES) and isinstance(node.input.op, MOVES)):
            return None
        chain = chain_to(node, lambda link: isinstance(link.op, MOVES))
        x = chain[0].input
        numbers, sources = numbered(x), numbered(x, chain)
        if np.array_equal(sources, numbers):
            return x
        if isinstance(node.op, ops.Reshape) and node.type.pixels == 1:
            return None  # a dense layer may absorb it
        channels = sources[0, 0, 0]
        within_pixels = node.type.shape[:2] == x.type.shape[:2] and channels.max() < x.type.channels
        if within_pixels and np.array_equal(sources, numbers[..., channels]):
            return ops.Take(channels)(x)
        merged = ops.Rearrange.matching(sources[0], x.type.shape)
        return merged(x) if merged else None


@dataclass(frozen=True)
class HoistElementwise(LoweringPass):
    """affine(rearrange(conv(x))) -> rearrange(affine(conv(x))), and so for any op of one input

    The op then joins the convolution's kernel and its other affines. This is what follows a
    transposed convolution or a depth-to-space.
    """

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not isinstance(node.op, ops.Elementwise) or len(node.inputs) > 1:
            return None
        move = node.input
        if not isinstance(move.op, ops.Rearrange) or shared(move) or shared(x := move.input):
            return None
        if isinstance(node.op, ops.Decode | ops.Pack):  # their readers choose how they are stored
            return None
        came_from = move.op.sources(x.type.shape) % x.type.channels
        became = np.zeros(x.type.channels, int)
        became[came_from] = np.arange(node.type.channels)
        op: Any = node.op
        by_channel = {
            field.name: values[became]
            for field in fields(op)
            if isinstance(values := getattr(op, field.name), np.ndarray) and len(values) > 1
        }
        splits_channels = (became[came_from] != np.arange(node.type.channels)).any()
        if came_from.size < x.type.pixels * x.type.channels or (by_channel and splits_channels):
            return None
        return move.on(replace(node, op=replace(op, **by_channel), inputs=(x,)))


def numbered(x: Node, moves: Iterable[Node] = ()) -> Array:
    """A batch of one that holds each element's index in `x`, once `moves` have moved it."""
    numbers = np.arange(x.type.pixels * x.type.channels, dtype=np.int32).reshape(1, *x.type.shape)
    for move in moves:
        numbers = evaluate(move, [numbers], 1)
    return numbers
