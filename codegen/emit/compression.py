"""Stores an array of few distinct elements as indices into a palette of them."""

from dataclasses import dataclass

import numpy as np

from qcompile.codegen.emit.prefix_code import prefix_coded
from qcompile.ir import Array
from qcompile.ir.streams import LEAST_COMMON_SHARE, Stream
from qcompile.ir.types import MAX_LEVELS, index_bits

LARGEST_SHARE = 0.9  # of the array's size; a smaller gain does not repay the copy made at load
CODED_BITS, LONGER_BITS = range(5, 8), 4
"""No kernel reads these widths packed, and most of their levels are rare. So they get a prefix
code, whose longest is so many bits longer."""


@dataclass(frozen=True)
class Compressed:
    stream: Stream
    palette: Array
    count: int
    lengths: Array | None = None  # of a prefix code: for each entry of the palette, its bits

    @property
    def nbytes(self) -> int:
        lengths = 0 if self.lengths is None else self.lengths.nbytes
        return self.stream.data.nbytes + self.palette.nbytes + lengths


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
    palette = used.astype(np.int16).astype(flat.dtype)
    forms = [Compressed(Stream.of(indices, bits), palette, flat.size)]
    if bits in CODED_BITS:
        data, symbols, lengths = prefix_coded(indices, bits + LONGER_BITS)
        stream = Stream(data, bits + LONGER_BITS)
        forms.append(Compressed(stream, palette[symbols], flat.size, lengths))
    best = min(forms, key=lambda form: form.nbytes)
    return best if best.nbytes <= LARGEST_SHARE * array.nbytes else None
