"""Finds attention by what it computes, and spares it the copies that split and join its heads."""

from dataclasses import dataclass, replace
from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from qcompile.frontend.decompositions.movement import swap_axes
from qcompile.ir import Array, Graph, Node, Shared, ops, rewrite
from qcompile.ir.interpreter import evaluate
from qcompile.ir.ops.attention import VALUES, compact_bias
from qcompile.passes.lowering.rearrangements import MOVES, numbered
from qcompile.passes.manager import LoweringPass

MASKED = -1e4  # a score that is set to this or less gets no share


@dataclass(frozen=True)
class FuseAttention(LoweringPass):
    """matmul(softmax(matmul(q, k) * scale + constant), v) -> attention(q, k, v)

    A product of a softmax that stays apart gets a note that says why.
    """

    def rule(self, node: Node, shared: Shared) -> Node | None:
        if not isinstance(node.op, ops.MatMul):
            return None
        chain = [node.input]
        while source := _varying_input(chain[0]):
            chain.insert(0, source)
        product, *links = chain
        if not any(isinstance(link.op, ops.Softmax) for link in links):
            return None
        if any(map(shared, chain)):
            return replace(
                node, note="attention stores its scores whole, since another op reads them"
            )
        if not (isinstance(product.op, ops.MatMul) and (found := _scale_and_bias(product, links))):
            reason = "more than a scale and a constant mask or bias lies between its two products"
            return replace(node, note=f"attention stores its scores whole, since {reason}")
        (queries, turned), values = product.inputs, node.inputs[1]
        depths = queries.type.channels, queries.type.channels, values.type.channels
        op = ops.Attention(depths, scale=found[0], bias=found[1])
        return op(queries, swap_axes(turned, 1, 2), values)


def _varying_input(node: Node) -> Node | None:
    """Of an op that may stand between attention's two products."""
    if isinstance(node.op, (*MOVES, ops.Affine, ops.Softmax, ops.Add, ops.Select)):
        sources = [x for x in node.inputs if not isinstance(x.op, ops.Constant)]
        if len(sources) == 1:
            return sources[0]
    return None


def _scale_and_bias(product: Node, links: list[Node]) -> tuple[float, Array | None] | None:
    """If `links` compute `softmax(product * scale + bias)` along the product's own channels."""
    places, scale, previous = numbered(product), 1.0, product
    bias: Array = np.zeros(places.shape, np.float32)
    has_softmax, keys = False, product.type.channels
    for link in links:
        operands = [bias if x is previous else evaluate(x, [], 1) for x in link.inputs]
        match op := link.op:
            case ops.Rearrange() | ops.Reshape() | ops.Take():
                places = evaluate(link, [places], 1)
            case _ if has_softmax or link.type != previous.type:
                return None
            case ops.Softmax(log=False) if (np.ptp(places // keys, axis=-1) == 0).all():
                has_softmax, previous = link.type.channels == keys, link
                continue
            case ops.Affine() if (op.scale == op.scale[0]).all() and op.scale[0] > 0:
                scale *= float(op.scale[0])
            case ops.Select() if link.input is not previous:
                fill = 1 if link.inputs[2] is previous else 2
                if not (operands[fill] <= MASKED).all():
                    return None
                operands[fill] = np.full(1, -inf, np.float32)
            case ops.Add():
                pass
            case _:
                return None
        bias, previous = evaluate(link, operands, 1), link
    is_in_place = has_softmax and np.array_equal(places, numbered(product))
    if not (is_in_place and np.isfinite(bias.max(axis=-1)).all()):
        return None
    return scale, compact_bias(bias.swapaxes(0, 1)) if bias.any() else None


class _Origin(NamedTuple):
    """Where each element of an input to attention lay before it was moved and scaled."""

    node: Node
    scale: float
    pixels: Array  # [rows, tokens, depth], as are the channels
    channels: Array

    @classmethod
    def of(cls, x: Node, may_scale: bool) -> "_Origin":
        moves: list[Node] = []
        scale = 1.0
        while True:
            if isinstance(x.op, (*MOVES, ops.Resize)):
                moves.insert(0, x)
            elif may_scale and _is_plain_scale(x):
                assert isinstance(x.op, ops.Affine)
                scale *= float(x.op.scale[0])
            else:
                break
            x = x.input
        return cls(x, scale, *np.divmod(numbered(x, moves)[0], x.type.channels))

    def slices(self, heads: int) -> tuple[int, int] | None:
        """The first head's first channel and the stride, if so many rows are one row's heads."""
        _, tokens, depth = self.pixels.shape
        pixels, channels = (x.reshape(-1, heads, tokens, depth) for x in self[2:])
        start = int(channels.flat[0])
        stride = int(channels[0, 1, 0, 0]) - start if heads > 1 else 0
        expected = start + stride * np.arange(heads)[:, None, None] + np.arange(depth)
        fits = (pixels == pixels[:, :1, :, :1]).all() and (channels == expected).all()
        return (start, stride) if fits and stride >= 0 else None


def _is_plain_scale(node: Node) -> bool:
    if not isinstance(op := node.op, ops.Affine) or node.input.type != node.type:
        return False
    return op.scale.size == 1 and not op.shift.any()


@dataclass(frozen=True)
class ReadHeadsInPlace(LoweringPass):
    """attention(split(x), ...) -> split(attention(x, ...)), which the join after it then undoes"""

    def __call__(self, graph: Graph) -> Graph:
        @cache
        def in_order(x: Node, pixels: tuple[tuple[int, ...], ...]) -> Node | None:
            """Whole pixels, moved at most once for all who read them."""
            places = np.array(pixels)[..., None] * x.type.channels + np.arange(x.type.channels)
            if np.array_equal(places, numbered(x)[0]):
                return x
            move = ops.Rearrange.matching(places, x.type.shape)
            return move(x) if move else None

        def rule(node: Node, shared: Shared) -> Node | None:
            if not isinstance(op := node.op, ops.Attention) or op.heads > 1:
                return None
            if op.depths != tuple(x.type.channels for x in node.inputs):
                return None
            origins = [_Origin.of(x, side != VALUES) for side, x in enumerate(node.inputs)]
            rows, tokens, depth = node.type.shape
            for heads in (n for n in range(rows, 0, -1) if rows % n == 0):
                slices = [found for x in origins if (found := x.slices(heads))]
                if len(slices) == len(origins):
                    break
            else:
                return None
            orders = (tuple(map(tuple, x.pixels[::heads, :, 0].tolist())) for x in origins)
            inputs = list(filter(None, map(in_order, (x.node for x in origins), orders)))
            if len(inputs) < len(origins):
                return None
            bias = op.bias
            if bias is not None and len(bias) > 1:
                bias = compact_bias(bias.reshape(-1, heads, *bias.shape[2:]))
            starts, strides = zip(*slices, strict=True)
            scale = op.scale * origins[0].scale * origins[1].scale
            joined = ops.Attention(op.depths, starts, strides, heads, scale, bias)(*inputs)
            by_head = (rows // heads, (1, 0, 0)), (heads, (0, 0, depth))
            return ops.Rearrange(by_head, ((tokens, (0, 1, 0)),), ((depth, (0, 0, 1)),))(joined)

        return rewrite(graph, rule)
