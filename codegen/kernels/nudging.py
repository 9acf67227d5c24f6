"""The kernel of `Nudge`.

Edges join channels at random, and a vector of channels could only follow them lane by lane. So a
strip of a row is turned over: a vector then holds one channel of several pixels, and an edge costs
one multiplication and one sum for all of them.
"""

from collections.abc import Sequence

import numpy as np

from qcompile.codegen.kernels.pixelwise import each_block
from qcompile.codegen.kernels.registry import row_kernel
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import Scratch
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    cast,
    like,
    minimum,
    narrowest,
    shuffle,
    splat,
)
from qcompile.common.integers import ceil_div, round_up
from qcompile.ir import Array, Int, ops

SQUARE = 8  # the int16 lanes of 128 bits, within which every CPU interleaves cheaply
LONGEST_STRIP = 64


@row_kernel(ops.Nudge)
def nudge(k: Builder, step: Step, op: ops.Nudge, y: Expr) -> None:
    width = step.head.type.shape[1]
    length = min(width, SQUARE if step.isa.for_size else LONGEST_STRIP)
    strips, rest = divmod(width, length)
    strip = _Strip(k, step, op, length)
    with k.loop(strips) as number:
        strip.write(y, number * length, length)
    if rest:
        strip.write(y, width - rest, rest)


class _Strip:
    """Scratch memory for `length` pixels, and the code that takes a strip through it."""

    def __init__(self, k: Builder, step: Step, op: ops.Nudge, length: int) -> None:
        self.k, self.step, self.op = k, step, op
        self.side = min(SQUARE, step.width)
        self.pixels, self.channels = round_up(length, self.side), step.blocks * step.width
        # The stairs that edges read: [count, 2], a staircase and a channel.
        self.read, self.read_by_edge = np.unique(op.edges[:, :2], axis=0, return_inverse=True)
        size = self.pixels * self.channels
        scratch = Scratch(2 * (size + max(size, self.pixels * len(self.read))))
        self.by_channel = k.memory(scratch, "int16")
        self.stairs = self.by_pixel = self.by_channel.at(size)  # one is done when the other starts

    def write(self, y: Expr, left: Expr, count: int) -> None:
        self._turn_over(y, left, count)
        self._climb_stairs()
        self._follow_edges()
        self._turn_back(count)
        width = self.step.width

        def nudged(x: Expr, blocks: list[Expr]) -> list[Expr]:
            pixel = self.by_pixel.at((x - left) * self.channels)
            return [cast(pixel.load(block * width, width), "int32") for block in blocks]

        each_block(self.k, self.step, y, nudged, of_columns=(left, count))

    def _turn_over(self, y: Expr, left: Expr, count: int) -> None:
        k, side, source = self.k, self.side, self.step.reads[self.step.head.input]
        row = k.memory(source, "int16").at(k.let(source.layout.offset(y, left)))
        with k.loop(ceil_div(count, side)) as group:
            pixels = [group * side + n for n in range(side)]
            if count % side:
                pixels = [k.let(minimum(x, count - 1)) for x in pixels]
            with k.loop(self.channels // side) as part:
                starts = (x * source.layout.pixel_stride + part * side for x in pixels)
                for n, channel in enumerate(_turned(k, [row.load(at, side) for at in starts])):
                    self.by_channel.store((part * side + n) * self.pixels + group * side, channel)

    def _climb_stairs(self) -> None:
        k, sums = self.k, self.step.head.input.type.element
        assert isinstance(sums, Int)
        for number in np.unique(self.read[:, 0]):
            (entries,), cuts = (self.read[:, 0] == number).nonzero(), self.op.cuts[number]
            with k.loop(len(entries), int(entries[0])) as entry:
                channel = self._row(self.by_channel, self.read[:, 1], entry)
                for first, lanes in self._vectors():
                    x = k.let(channel.load(first, lanes))
                    stair = like(x, int(self.op.floors[number]))
                    for cut in cuts[cuts <= sums.hi].tolist():
                        stair += cast(x >= like(x, cut), "int16")
                    self.stairs.store(entry * self.pixels + first, stair)

    def _follow_edges(self) -> None:
        k, (_, _, targets, weights) = self.k, self.op.edges.T
        if not len(targets):
            return
        with k.loop(len(targets)) as edge:
            stairs = self._row(self.stairs, self.read_by_edge.ravel(), edge)
            target = self._row(self.by_channel, targets, edge)
            weight = k.let(k.table(weights.astype(np.int16)).load(edge))
            for first, lanes in self._vectors():
                shift = stairs.load(first, lanes) * splat(weight, lanes)
                target.store(first, target.load(first, lanes) + shift)

    def _turn_back(self, count: int) -> None:
        k, side = self.k, self.side
        with k.loop(ceil_div(count, side)) as group, k.loop(self.channels // side) as part:
            starts = ((part * side + n) * self.pixels + group * side for n in range(side))
            for n, pixel in enumerate(
                _turned(k, [self.by_channel.load(at, side) for at in starts])
            ):
                self.by_pixel.store((group * side + n) * self.channels + part * side, pixel)

    def _row(self, memory: Memory, rows: Array, index: Expr) -> Memory:
        """The strip's pixels in row `rows[index]` of a turned-over array."""
        starts = self.k.table(narrowest(rows * self.pixels))
        return memory.at(self.k.let(cast(starts.load(index), "int32")))

    def _vectors(self) -> list[tuple[int, int]]:
        """The first pixel and the lanes of each vector that covers the strip."""
        most = max(self.side, 2 * self.step.isa.lanes)
        return [(at, min(most, self.pixels - at)) for at in range(0, self.pixels, most)]


def _turned(k: Builder, rows: Sequence[Expr]) -> list[Expr]:
    """The columns of a square, by rounds of interleaving each row with the one half way down."""
    side, vectors = len(rows), list(map(k.let, rows))
    halves = np.arange(2 * side).reshape(2, side).T.reshape(2, side)
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
        vectors = [k.let(shuffle(pair, half)) for pair in pairs for half in halves]
    return vectors
