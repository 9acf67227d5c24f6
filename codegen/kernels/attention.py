"""Attention in one kernel, which holds the scores of only a few queries at a time.

A tile's queries lie across the lanes. Keys and values are then read where they are, and the
softmax needs no sum across lanes.
"""

from collections.abc import Sequence
from math import inf

import numpy as np

from qcompile.codegen.kernels.functions import larger, share_of_largest
from qcompile.codegen.kernels.pixelwise import each_block
from qcompile.codegen.kernels.products import Matrix, Sum, multiply
from qcompile.codegen.kernels.registry import tiled_kernel
from qcompile.codegen.kernels.shuffles import power_of_two_within, transposed
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import Scratch
from qcompile.codegen.tir import (
    Builder,
    Expr,
    divide,
    like,
    minimum,
    splat,
    tile_start,
)
from qcompile.common.integers import ceil_div, round_up
from qcompile.ir import ops
from qcompile.ir.ops.attention import KEYS, QUERIES, VALUES

QUERY_VECTORS = 3  # in a tile


@tiled_kernel(ops.Attention)
def attention(k: Builder, step: Step, op: ops.Attention) -> None:
    rows, queries, _ = step.head.type.shape
    tile = _Tile(k, step, op)
    whole, spare = divmod(queries, tile.span)
    tiles, groups = whole + bool(spare), op.heads // tile.heads
    with k.tasks(rows * groups * tiles) as task:
        matrix, number = map(k.let, divide(task, tiles))
        y, group = map(k.let, divide(matrix, groups))
        if not (whole and spare):
            tile.write(y, group, number * tile.span, min(queries, tile.span))
            return
        with k.when(number < whole):
            tile.write(y, group, number * tile.span, tile.span)
        with k.when(number >= whole):
            tile.write(y, group, whole * tile.span, spare)


class _Tile:
    """Some queries of as few heads as fill whole blocks of the result."""

    def __init__(self, k: Builder, step: Step, op: ops.Attention) -> None:
        self.k, self.step, self.op, self.lanes = k, step, op, step.isa.lanes
        self.tokens, self.keys = (step.head.inputs[n].type.shape[1] for n in (QUERIES, KEYS))
        self.span = min(QUERY_VECTORS * self.lanes, round_up(self.tokens, self.lanes))
        counts = (n for n in range(1, op.heads) if op.heads % n == 0)
        self.heads = next((n for n in counts if n * op.depths[VALUES] % step.width == 0), op.heads)
        self.pitch = round_up(self.heads * op.depths[VALUES], step.width)
        # Each has a column for every query, apart from the results, which have a row.
        self.queries, self.scores, self.factors, self.results = (
            k.memory(Scratch(4 * self.span * count), "float32")
            for count in (op.depths[QUERIES], self.keys, 1, self.pitch)
        )

    def write(self, y: Expr, group: Expr, first: Expr, count: int) -> None:
        k, width = self.k, self.step.width
        with k.loop(self.heads) as within:
            head = k.let(group * self.heads + within)
            self._turn_queries(self._source(QUERIES, y, head), first, count)
            self._score(self._source(KEYS, y, head), self._bias(y, head, first), count)
            self._exponentiate(count)
            self._mix(self._source(VALUES, y, head), within, count)

        blocks = self.pitch // width

        def values(x: Expr, numbers: list[Expr]) -> list[Expr]:
            pixel = self.results.at((x - first) * self.pitch - group * self.pitch)
            return [pixel.load(block * width, width) for block in numbers]

        each_block(k, self.step, y, values, (first, count), (group * blocks, blocks))

    def _source(self, side: int, y: Expr, head: Expr) -> Matrix:
        buffer = self.step.reads[self.step.head.inputs[side]]
        start = buffer.layout.offset(y, 0) + head * self.op.strides[side] + self.op.starts[side]
        return Matrix(
            self.k.memory(buffer, "float32").at(self.k.let(start)), buffer.layout.pixel_stride
        )

    def _bias(self, y: Expr, head: Expr, first: Expr) -> Matrix | None:
        if self.op.bias is None:
            return None
        table = np.pad(self.op.bias.swapaxes(2, 3), [(0, 0)] * 3 + [(0, -self.tokens % self.lanes)])
        rows, heads, keys, pitch = table.shape
        matrix = (y * heads if rows > 1 else 0) + (head if heads > 1 else 0)
        return Matrix(self.k.table(table).at(self.k.let(matrix * keys * pitch + first)), pitch)

    def _turn_queries(self, source: Matrix, first: Expr, count: int) -> None:
        """Past the last query, it is repeated."""
        k, depth = self.k, self.op.depths[QUERIES]
        size = power_of_two_within(min(self.lanes, depth))
        with k.loop(ceil_div(count, self.lanes)) as vector, k.loop(ceil_div(depth, size)) as part:
            channel, lane = k.let(tile_start(part, size, depth)), vector * self.lanes
            tokens = (k.let(minimum(first + lane + n, self.tokens - 1)) for n in range(self.lanes))
            rows = [
                k.let(source.first.load(token * source.down + channel, size)) for token in tokens
            ]
            for n, x in enumerate(transposed(k, rows)):
                self.queries.store((channel + n) * self.span + lane, x * like(x, self.op.scale))

    def _score(self, keys: Matrix, bias: Matrix | None, count: int) -> None:
        def store(sums: Sequence[Sum]) -> None:
            for key, query, value in sums:
                if bias:
                    value = value + bias.first.load(key * bias.down + query, self.lanes)
                self.scores.store(key * self.span + query, value)

        sizes = self.keys, self.op.depths[KEYS], round_up(count, self.lanes)
        multiply(
            self.k, self.step.isa, keys, Matrix(self.queries, self.span), sizes, self.lanes, store
        )

    def _exponentiate(self, count: int) -> None:
        """The softmax, but for its division, which the fewer results get instead."""
        k, lanes, starts = self.k, self.lanes, range(0, count, self.lanes)
        largest = [k.variable(splat(-inf, lanes, "float32")) for _ in starts]
        totals = [k.variable(splat(0, lanes, "float32")) for _ in starts]
        with k.loop(k.hidden(self.keys)) as key:
            for start, most in zip(starts, largest, strict=True):
                score = k.let(self.scores.load(key * self.span + start, lanes))
                most.value = larger(most.value, score)
        with k.loop(k.hidden(self.keys)) as key:
            for start, most, total in zip(starts, largest, totals, strict=True):
                place = self.scores.at(key * self.span + start)
                share = k.let(share_of_largest(k, place.load(0, lanes) - most.value))
                place.store(0, share)
                total.value += share
        for start, total in zip(starts, totals, strict=True):
            self.factors.store(start, like(total.value, 1) / total.value)

    def _mix(self, values: Matrix, head: Expr, count: int) -> None:
        depth = self.op.depths[VALUES]
        lanes, results = power_of_two_within(min(self.lanes, depth)), self.results.at(head * depth)

        def store(sums: Sequence[Sum]) -> None:
            for query, channel, value in sums:
                factor = splat(self.factors.load(query), lanes)
                results.store(query * self.pitch + channel, value * factor)

        shares = Matrix(self.scores, down=1, across=self.span)
        multiply(self.k, self.step.isa, shares, values, (count, self.keys, depth), lanes, store)
