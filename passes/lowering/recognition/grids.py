"""Recognises floats that are whole multiples of one step."""

import numpy as np

from qcompile.ir import Array, Codebook
from qcompile.ir.types import MAX_LEVELS

TOLERANCE = 1e-5
"""As a share of the largest value. `hard - soft + soft` leaves an error of a few last bits."""

_FIRST_TRIED = 8
"""So few values already rule out nearly every step for weights that are not quantized."""


def step_of(values: Array) -> float | None:
    """The largest step of which all `values` are multiples; 0 if they are all zero."""
    magnitudes = np.abs(values).astype(np.float64).ravel()
    if not (largest := magnitudes.max()):
        return 0.0
    distinct = np.unique(np.rint(magnitudes / largest * 2**20)) / 2**20
    candidates = np.arange(1, MAX_LEVELS)[:, None]  # for the largest magnitude, in steps
    for tried in (distinct[:_FIRST_TRIED], distinct):
        steps = tried * candidates
        candidates = candidates[
            (np.abs(steps - np.rint(steps)) <= TOLERANCE * candidates).all(axis=1)
        ]
    if not len(candidates):
        return None
    counts = np.rint(magnitudes / largest * candidates[0])
    return float(counts @ magnitudes / (counts @ counts))


def evenly_spaced(integers: Array) -> Array | None:
    """The fewest evenly spaced levels, at least two, that hold `integers`; None if too many."""
    distinct = np.unique(integers).astype(np.int64)
    if len(distinct) == 1:
        distinct = np.union1d(distinct, -distinct if distinct.any() else [1])
    levels = np.arange(distinct[0], distinct[-1] + 1, np.gcd.reduce(np.diff(distinct)))
    return levels if len(levels) <= MAX_LEVELS else None


def as_codebook(weight: Array) -> tuple[Codebook, Array] | None:
    """Float filters as integers and a scale for each, if that is what they are."""
    scales = []
    for values in weight:
        if (step := step_of(values)) is None:
            return None
        scales.append(step)
    scale = np.array(scales).reshape(-1, 1, 1, 1)
    if not scale.any():
        return None
    integers = np.rint(weight / np.where(scale, scale, 1))
    # A filter of zeros needs no level of its own, since its scale is zero.
    integers = np.where(scale, integers, integers.flat[np.abs(integers).argmax()])
    levels = evenly_spaced(integers)
    return None if levels is None else (Codebook.of(integers, levels), scale.ravel())
