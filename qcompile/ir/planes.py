"""Any set of levels as a weighted sum of bit planes, which is what popcounts can multiply."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Planes:
    """Level i of row r is `levels[r, 0] + weights[r] @ bits[i]`."""

    bits: NDArray[Any]  # [levels, planes] of 0 and 1
    weights: NDArray[Any]  # [rows, planes]

    def __len__(self) -> int:
        return int(self.bits.shape[1])


def decompose(levels: NDArray[Any]) -> Planes:
    """The fewest planes for sorted `levels[rows, count]`."""
    return min(_candidates(levels), key=len)


def decompose_centred(levels: NDArray[Any]) -> Planes:
    """The fewest planes that, read as +-1, sum to twice the level with nothing left over.

    One side of a product must have this form. An offset left over would multiply the sum of the
    other side, which an XOR-popcount against a constant plane supplies.
    """

    def centred(planes: Planes) -> Planes:
        offset = 2 * levels[:, :1] + planes.weights.sum(axis=1, keepdims=True)
        if not offset.any():
            return planes
        constant = np.zeros((len(planes.bits), 1), np.int64)
        return Planes(np.hstack([planes.bits, constant]), np.hstack([planes.weights, -offset]))

    return min(map(centred, _candidates(levels)), key=len)


def _candidates(levels: NDArray[Any]) -> list[Planes]:
    above_lowest = levels.astype(np.int64) - levels[:, :1]
    index = np.arange(levels.shape[1])[:, None]
    thermometer = Planes((index > index[:-1].T).astype(np.int64), np.diff(above_lowest, axis=1))
    places = 1 << np.arange((len(index) - 1).bit_length())
    digits = Planes(index // places % 2, above_lowest[:, places])
    digits_fit = np.array_equal(digits.weights @ digits.bits.T, above_lowest)
    return [digits, thermometer] if digits_fit else [thermometer]
