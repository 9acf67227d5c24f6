"""Quantized weights."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from qcompile.ir.streams import Stream
from qcompile.ir.types import MAX_LEVELS, MOST_VALUES, Array, index_bits, require

LARGEST_LEVEL = 2**15 - 1


@dataclass(frozen=True, eq=False)
class Codebook:
    """Weights as indices into sorted integer levels: one row of levels, or one per filter."""

    indices: Array  # uint8 [outputs, height, width, inputs per group]
    levels: Array  # int32 [1 or outputs, count]

    def __post_init__(self) -> None:
        rows, count = self.levels.shape
        require(self.levels.dtype.kind == "i", "a codebook's levels must be integers")
        require(rows in (1, len(self.indices)), f"{rows} rows of levels for {self.shape} weights")
        require(2 <= count <= MAX_LEVELS, f"a codebook has 2 to {MAX_LEVELS} levels, not {count}")
        require((np.diff(self.levels) >= 0).all(), "a codebook's levels must be sorted")
        require(np.abs(self.levels).max() <= LARGEST_LEVEL, "a codebook's levels must fit 16 bits")
        require(self.indices.max() < count, "an index lies outside its codebook")

    @classmethod
    def of(cls, values: Array, levels: Array) -> "Codebook":
        """The codebook that holds `values`, each of which must be one of its filter's levels."""
        levels = np.atleast_2d(levels).astype(np.int32)
        rows = values.reshape(len(levels), -1)
        indices = np.stack(
            [
                np.searchsorted(row_levels[:-1].astype(values.dtype), row).astype(np.uint8)
                for row_levels, row in zip(levels, rows, strict=True)
            ]
        )
        codebook = cls(indices.reshape(values.shape), levels)
        require(np.array_equal(codebook.values, values), "a weight is not one of its levels")
        return codebook

    @classmethod
    def unpack(cls, stream: Stream, shape: tuple[int, ...], levels: Array) -> "Codebook":
        require(0 < prod(shape) <= MOST_VALUES, f"a layer has 1 to {MOST_VALUES:,} weights")
        return cls(stream.indices(prod(shape)).reshape(shape), levels)

    @cached_property
    def stream(self) -> Stream:
        """The indices as they are stored."""
        return Stream.of(self.indices, self.bits)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape

    @property
    def bits(self) -> int:
        return index_bits(self.levels.shape[1])

    @property
    def nbytes(self) -> int:
        return self.stream.data.size + 2 * self.levels.size

    @cached_property
    def values(self) -> Array:
        return self.look_up(self.levels.astype(np.int16))

    @cached_property
    def signed_sums(self) -> tuple[Array, Array]:
        """Each filter's sum of negative weights and of positive weights."""
        filters = self.values.reshape(len(self.values), -1)
        return np.minimum(filters, 0).sum(axis=1), np.maximum(filters, 0).sum(axis=1)

    def look_up(self, table: Array) -> Array:
        """Every weight's entry in a table shaped like `levels`."""
        rows = self.indices.reshape(len(table), -1)
        return np.take_along_axis(table, rows, axis=1).reshape(self.shape)

    def __str__(self) -> str:
        return f"{self.bits}-bit[{'x'.join(map(str, self.shape))}]"
