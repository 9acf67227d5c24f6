"""Chooses the integer grid for a layer's input.

Scaling an input channel costs nothing at run time, since it merges with the previous layer's
scale, and the weights take the inverse. That moves difficulty between the two sides: equal ranges
suit the activations, while weights round best when all matter equally. A few such balances are
tried, each with its best clip, and the one with the least error in the layer's output is kept.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from qcompile.common.integers import ceil_div
from qcompile.common.plans import Widths
from qcompile.post_training.frontier import Stash
from qcompile.post_training.layers import Grid, Layer
from qcompile.quantizers.ranges import (
    NEGLIGIBLE,
    SURVEYED_BATCHES,
    SURVEYED_PIXELS,
    Survey,
    least_error_clip,
    least_error_steps,
    weight_levels,
)

BALANCES = ((0.5, 0.0), (0.5, 0.5), (0.75, 0.25), (1.0, 0.0))
"""Pairs (p, q), for a channel's step in proportion to activations**p / weights**q."""
COMPENSATED_SHARE = 0.5
"""About how much of the weights' rounding error is left after `round_with_feedback`."""
SCORED_FILTERS = 48


def survey_of(values: Stash, every: int = 1) -> Survey:
    """From one batch in `every`."""
    random = torch.Generator().manual_seed(every)
    batches = range(0, len(values), every * ceil_div(len(values), SURVEYED_BATCHES))
    kept = ceil_div(SURVEYED_PIXELS, len(batches))
    parts = [Survey.of(values[index].flatten(0, 2), random, kept) for index in batches]
    return Survey.joined(parts, random)


def choose_grid(layer: Layer, values: Stash, widths: Widths) -> Grid:
    """The grid for `values`, which are the layer's input."""
    survey, importance, candidates = survey_of(values), layer.importance, []
    # Proposals come from half of the batches, so the rest expose those that only fit by chance.
    for centre, units in _proposals(layer, survey_of(values, every=2), importance):
        clip = least_error_clip(survey, widths.activations, centre, units, importance)
        error = clip.error + COMPENSATED_SHARE * weight_error(layer, survey, units, widths.weights)
        candidates.append((error, centre, 1 / (units * clip.step), clip.lo))
    _, centre, gain, lo = min(candidates, key=lambda candidate: candidate[0])
    top = 2**widths.activations - 1
    if layer.is_padded:
        return Grid(gain, torch.zeros_like(gain), lo, lo + top)
    return Grid(gain, -centre * gain - lo, 0, top)  # kernels are fastest on unsigned integers


def _proposals(layer: Layer, survey: Survey, importance: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each channel, the value that becomes zero and the relative size of its step."""
    least, most = survey.bounds
    zero = torch.zeros_like(least)
    may_shift = survey.is_signed and not layer.is_padded  # padding needs zero to stay zero
    weight_sizes = (importance + 0.01 * importance.mean() + NEGLIGIBLE).sqrt()
    yield zero, torch.ones_like(zero)
    for centre in (zero, survey.pixels.mean(0)) if may_shift else (zero,):
        spread = survey.spread(centre)
        for spread_power, weight_power in BALANCES:
            yield centre, spread**spread_power / weight_sizes**weight_power
    if may_shift:
        yield (least + most) / 2, survey.hedged(most - least)
    for span in survey.spans():
        yield zero, span


def weight_error(layer: Layer, survey: Survey, units: Tensor, bits: int) -> float:
    """The output's squared error if weights for inputs in these units are simply rounded."""
    weight = layer.weight
    stride = ceil_div(weight.shape[1], SCORED_FILTERS)
    some = weight[:, ::stride] * layer.by_input(units)
    energy = layer.by_input(survey.pixels.var(0, correction=0) / units.square())
    energy = energy.expand(-1, -1, weight.shape[2], -1).flatten(2)
    _, errors = least_error_steps(some.flatten(2), energy, weight_levels(bits), tries=6)
    return float(errors.sum()) * weight.shape[1] / some.shape[1]
