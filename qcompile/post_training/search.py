"""Chooses each layer's widths, for the least time within a budget of accuracy and size."""

from dataclasses import dataclass
from itertools import product
from math import inf

import numpy as np

from qcompile.common.plans import BYTES, FLOAT, Widths
from qcompile.ir import Array
from qcompile.post_training.options import CHOICES, Options

SIZE_WEIGHT = 0.25
"""Saving 4% of the 8-bit model's bytes is worth as much as saving 1% of its time."""
ACCURACY_PRICES, SIZE_PRICES = np.logspace(-5, 4, 180), (0, *np.logspace(-1.5, 4, 12))
MOST_SWAPS = 500


@dataclass(frozen=True)
class Candidate:
    """A plan, with the totals that the tables predict for it."""

    picks: Array  # for each layer, an index into `CHOICES`
    ms: float
    bytes: float
    drop: float
    cost: float  # time and size together, where the 8-bit model's time is 1


class Planner:
    """Solves the knapsack by putting prices on accuracy and size, and then spends the slack."""

    def __init__(self, options: Options) -> None:
        ms, sizes = (x / x[:, CHOICES.index(BYTES)].sum() for x in (options.ms, options.bytes))
        cost = ms + SIZE_WEIGHT * sizes
        self.tables = np.stack([options.ms, options.bytes, options.drop, cost])
        prices = product(ACCURACY_PRICES, SIZE_PRICES)
        picks = [(cost + a * options.drop + b * sizes).argmin(1) for a, b in prices]
        picks.append((options.bytes + options.drop / (options.drop.max() + 1)).argmin(1))
        unique = np.unique(picks, axis=0)
        self.candidates = [self._totalled(x) for x in unique if not _is_all_float(x)]
        self.candidates.append(self.uniform(BYTES))

    def uniform(self, widths: Widths) -> Candidate:
        return self._totalled(np.full(self.tables.shape[1], CHOICES.index(widths)))

    def cheapest(self, most_drop: float, most_bytes: float = inf) -> Candidate | None:
        allowed = [x for x in self.candidates if x.drop <= most_drop and x.bytes <= most_bytes]
        best = min(allowed, key=lambda x: x.cost, default=None)
        return best and self._improved(best, "cost", most_drop, most_bytes)

    def most_accurate(self, most_bytes: float = inf) -> Candidate | None:
        allowed = [x for x in self.candidates if x.bytes <= most_bytes]
        best = min(allowed, key=lambda x: x.drop, default=None)
        return best and self._improved(best, "drop", inf, most_bytes)

    def smallest(self, most_drop: float = inf) -> Candidate | None:
        allowed = [x for x in self.candidates if x.drop <= most_drop]
        return min(allowed, key=lambda x: x.bytes, default=None)

    def _improved(
        self, start: Candidate, goal: str, most_drop: float, most_bytes: float
    ) -> Candidate:
        """Change one layer at a time, while that lowers `goal` and stays within the limits."""
        best = start
        for _ in range(MOST_SWAPS):
            _, sizes, drop, cost = self.tables - self._chosen(best.picks)[..., None]
            allowed = (best.drop + drop <= most_drop) & (best.bytes + sizes <= most_bytes)
            change = np.where(allowed, cost if goal == "cost" else drop, 0)
            layer, choice = np.unravel_index(change.argmin(), change.shape)
            picks = best.picks.copy()
            picks[layer] = choice
            if change.min() >= 0 or _is_all_float(picks):
                break
            best = self._totalled(picks)
        return best

    def _chosen(self, picks: Array) -> Array:
        return self.tables[:, np.arange(len(picks)), picks]

    def _totalled(self, picks: Array) -> Candidate:
        return Candidate(picks, *self._chosen(picks).sum(1).tolist())


def _is_all_float(picks: Array) -> bool:
    return bool((picks == CHOICES.index(FLOAT)).all())
