"""A codebook's indices as a little-endian stream of bits, dense or sparse."""

from dataclasses import dataclass

import numpy as np

from qcompile.common.integers import ceil_div
from qcompile.ir.types import Array, require

MOST_GAP_BITS = 12
LEAST_COMMON_SHARE = 2 / 3  # below this, gaps cost more than they save


@dataclass(frozen=True, eq=False)
class Stream:
    """Entries of `bits + gap_bits` bits: an index and, above it, how many `common` ones precede it.

    With no gap bits, that is simply every index in turn.
    """

    data: Array
    bits: int
    gap_bits: int = 0
    common: int = 0

    @classmethod
    def of(cls, indices: Array, bits: int) -> "Stream":
        """The smallest stream that holds the indices."""
        flat = indices.ravel()
        counts = np.bincount(flat)
        if counts.max() > LEAST_COMMON_SHARE * flat.size:
            sparse = cls._sparse(flat, bits, int(counts.argmax()))
            if sparse.data.size < ceil_div(flat.size * bits, 8):
                return sparse
        return cls(_join(flat, bits), bits)

    @classmethod
    def _sparse(cls, flat: Array, bits: int, common: int) -> "Stream":
        listed = np.append(np.flatnonzero(flat[:-1] != common), flat.size - 1)
        gaps = np.diff(listed, prepend=-1) - 1
        gap_bits = min(
            range(1, MOST_GAP_BITS + 1), key=lambda n: ((gaps >> n) + 1).sum() * (bits + n)
        )
        # A gap that is too long is bridged by entries that list a common index.
        longest, ends = (1 << gap_bits) - 1, np.cumsum((gaps >> gap_bits) + 1)
        entries = np.full(ends[-1], longest << bits | common, "<u4")
        entries[ends - 1] = (gaps & longest) << bits | flat[listed]
        return cls(_join(entries, bits + gap_bits), bits, gap_bits, common)

    def indices(self, count: int) -> Array:
        require(0 <= self.gap_bits <= MOST_GAP_BITS, f"gaps cannot have {self.gap_bits} bits")
        width = self.bits + self.gap_bits
        stream = np.unpackbits(
            self.data, count=self.data.size * 8 // width * width, bitorder="little"
        )
        entries = np.packbits(stream.reshape(-1, width), axis=1, bitorder="little")
        if not self.gap_bits:
            require(len(entries) >= count, f"{len(entries)} weights are stored, not {count}")
            return entries[:count, 0]
        values = entries @ (1 << 8 * np.arange(entries.shape[1]))
        places = np.cumsum((values >> self.bits) + 1) - 1
        require(count - 1 in places, f"the stored weights do not end at number {count}")
        indices = np.full(count, self.common, np.uint8)
        indices[places[places < count]] = values[places < count] & (1 << self.bits) - 1
        return indices


def _join(entries: Array, width: int) -> Array:
    rows = entries.view(np.uint8).reshape(len(entries), -1)
    return np.packbits(
        np.unpackbits(rows, axis=1, count=width, bitorder="little"), bitorder="little"
    )
