"""Stores an array of few distinct elements as indices into a palette of them."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir import Array
from qcompile.ir.streams import LEAST_COMMON_SHARE, Stream
from qcompile.ir.types import MAX_LEVELS, index_bits

LARGEST_SHARE = 0.9  # of the array's size; a smaller gain does not repay the copy made at load


@dataclass(frozen=True)
class Compressed:
    stream: Stream
    palette: Array
    count: int


def compress(array: Array) -> Compressed | None:
    """None if the array is better used where it is stored."""
    flat = array.ravel()
    with np.errstate(invalid="ignore"):
        keys = flat.astype(np.int16)
    if not np.array_equal(keys, flat):
        flat = flat.view(np.uint8)  # words of bits may still be mostly empty
        if np.count_nonzero(flat) > (1 - LEAST_COMMON_SHARE) * flat.size:
            return None
        keys = flat.astype(np.int16)
    counts = np.bincount(keys.view(np.uint16))
    used = np.flatnonzero(counts)
    bits = index_bits(len(used))
    is_sparse = counts.max() > LEAST_COMMON_SHARE * flat.size
    if len(used) > MAX_LEVELS or not (is_sparse or bits <= LARGEST_SHARE * 8 * flat.itemsize):
        return None
    indices = (np.cumsum(counts > 0) - 1).astype(np.uint8)[keys.view(np.uint16)]
    stream, palette = Stream.of(indices, bits), used.astype(np.int16).astype(flat.dtype)
    is_smaller = stream.data.nbytes + palette.nbytes <= LARGEST_SHARE * array.nbytes
    return Compressed(stream, palette, flat.size) if is_smaller else None
