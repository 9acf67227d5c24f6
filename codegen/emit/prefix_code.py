"""Huffman's code, in a form that is read by looking a few bits up in one table."""

import heapq
from typing import NamedTuple

import numpy as np

from qcompile.ir import Array


class PrefixCoded(NamedTuple):
    """A little-endian stream of codes. Its next bits index both tables."""

    data: Array
    symbols: Array
    lengths: Array  # how many of those bits the symbol's code takes


def prefix_coded(indices: Array, table_bits: int) -> PrefixCoded:
    """For at least two distinct indices, with none left out below the largest."""
    counts = np.bincount(indices)
    codes, lengths = _codes(counts)
    while lengths.max() > table_bits:  # the rarest count as ever more common
        counts = np.maximum(counts, 2 * counts.min())
        codes, lengths = _codes(counts)
    table = np.empty(1 << table_bits, np.uint8)
    for symbol, (code, length) in enumerate(zip(codes, lengths, strict=True)):
        table[code :: 1 << length] = symbol
    places = np.arange(table_bits)
    bits, is_used = (codes[:, None] >> places & 1).astype(bool), places < lengths[:, None]
    data = np.packbits(bits[indices][is_used[indices]], bitorder="little")
    return PrefixCoded(data, table, lengths[table].astype(np.uint8))


def _codes(counts: Array) -> tuple[Array, Array]:
    """Each symbol's code, whose lowest bit is read first, and its length."""
    codes, lengths = np.zeros((2, len(counts)), np.int64)
    trees = sorted((count, [symbol]) for symbol, count in enumerate(counts.tolist()))
    while len(trees) > 1:
        (left, zeros), (right, ones) = heapq.heappop(trees), heapq.heappop(trees)
        codes[zeros + ones] *= 2
        codes[ones] += 1
        lengths[zeros + ones] += 1
        heapq.heappush(trees, (left + right, zeros + ones))
    return codes, lengths
