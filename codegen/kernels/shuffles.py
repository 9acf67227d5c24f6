"""Assembles vectors from values that lie elsewhere in memory, with few loads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qcompile.codegen.tir import Builder, Expr, Memory, join, lanes_of, shuffle, take
from qcompile.ir import Array

LONGEST_PERIOD = 9  # in blocks


@dataclass(frozen=True)
class Repeat:
    """Blocks that one loop can make: each turn reads as the first does, but `shift` further on."""

    first: int
    period: int  # the blocks of one turn
    turns: int
    shift: int


def power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def find_repeats(parts: Array, offsets: Array) -> Iterator[Repeat]:
    """Cover all blocks, given the part and the offset that each lane reads: [blocks, lanes]."""
    first = 0
    while first < len(offsets):
        periods = range(1, min(LONGEST_PERIOD, len(offsets) - first) + 1)
        repeats = (_repeat(parts, offsets, first, period) for period in periods)
        # The best one spares the most blocks from being written out.
        best = max(repeats, key=lambda repeat: repeat.period * (repeat.turns - 1))
        yield best
        first += best.period * best.turns


def _repeat(parts: Array, offsets: Array, first: int, period: int) -> Repeat:
    count = (len(offsets) - first) // period
    parts, offsets = (x[first:][: count * period].reshape(count, -1) for x in (parts, offsets))
    shift = int(offsets[1, 0] - offsets[0, 0]) if count > 1 else 0
    follows = ((np.diff(offsets, axis=0) == shift) & (parts[1:] == parts[0])).all(axis=1)
    return Repeat(first, period, 1 + int(np.append(follows, False).argmin()), shift)


def load_lanes(
    k: Builder, memory: Memory, offsets: Array, reach: int, room: int
) -> tuple[list[Expr], dict[int, int]]:
    """Vectors that hold the values at `offsets`, and the lane of each when counted through them.

    A load has at most `reach` lanes, and ends before the offset `room`.
    """
    vectors: list[Expr] = []
    places: dict[int, int] = {}
    wanted = np.unique(offsets)
    while len(wanted):
        start, near = int(wanted[0]), wanted[wanted < wanted[0] + reach]
        span = int(near[-1]) - start + 1
        lanes = min(1 << (span - 1).bit_length(), room - start)
        before = sum(map(lanes_of, vectors))
        places |= {offset: before + offset - start for offset in near.tolist()}
        vectors.append(k.let(memory.load(start, lanes)))
        wanted = wanted[len(near) :]
    return vectors, places


def transposed(k: Builder, rows: Sequence[Expr]) -> list[Expr]:
    """A vector of the rows' first lanes, then of their second, and so on.

    Both sizes are powers of two. With the matrix laid out flat, taking its even elements and then
    its odd ones moves one bit of the column's number to the front of each element's index.
    """
    lanes, count = len(rows), lanes_of(rows[0])
    if count > lanes:
        groups = range(0, count, lanes)
        return [v for at in groups for v in transposed(k, [take(row, at, lanes) for row in rows])]
    per_vector = lanes // count
    vectors = [k.let(join(rows[at : at + per_vector])) for at in range(0, lanes, per_vector)]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [
            k.let(shuffle(pair, range(parity, 2 * lanes, 2))) for parity in (0, 1) for pair in pairs
        ]
    return vectors
