"""Finds a staircase function's cut points by asking it, so that ties fall as they do in it."""

from collections.abc import Callable

import numpy as np

from qcompile.ir.types import Array

Staircase = Callable[[Array], Array]
"""Maps values [cuts, channels] to the number of cuts that each reaches; never decreasing."""

_INFINITY = 0x7F800000  # as a bit pattern


def integer_cuts(reached: Staircase, shape: tuple[int, int], lo: int, hi: int) -> Array:
    """For cut k of each channel, the least x in [lo, hi] that reaches it, or else hi + 1."""
    wanted = np.arange(1, shape[0] + 1)[:, None]
    low, high = np.full(shape, lo, np.int64), np.full(shape, hi + 1, np.int64)
    while (undecided := low < high).any():
        middle = np.minimum((low + high) // 2, hi)
        enough = reached(middle) >= wanted
        high = np.where(undecided & enough, middle, high)
        low = np.where(undecided & ~enough, middle + 1, low)
    return low


def float_cuts(reached: Staircase, shape: tuple[int, int]) -> Array:
    """The same over all finite float32 values, with infinity for a cut that none reaches."""

    def to_float(rank: Array) -> Array:
        magnitude = np.abs(rank).astype(np.int32).view(np.float32)
        return np.where(rank < 0, -magnitude, magnitude)

    largest = _INFINITY - 1
    return to_float(integer_cuts(lambda rank: reached(to_float(rank)), shape, -largest, largest))
