"""Meets a budget: plans, quantizes, checks on held-out samples, and corrects the plan."""

from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from qcompile.common.plans import BYTES, Plan, Widths
from qcompile.errors import QCompileError
from qcompile.post_training.options import measure_options
from qcompile.post_training.search import Candidate, Planner
from qcompile.post_training.trials import QUICK, Bench, Effort, Trial

MEASURING_WORK = 1.5
USUAL_TRIALS, MOST_TRIALS, MOST_THOROUGH_TRIALS = 3, 7, 2
FIRST_GUESS = 0.8
"""The measured drop over the sum of the layers' own, which later layers partly make up for."""
AIM, WORTHWHILE_SAVING = 0.93, 0.02
CURVE_POINTS = 24
SMALLEST = Widths(2, 8)


@dataclass(frozen=True)
class Budget:
    drop: float
    bytes: float = inf
    drop_is_promised: bool = True  # otherwise it gives way to `bytes`

    def allows(self, trial: Trial) -> bool:
        return trial.fidelity.likely_worst_drop <= self.drop and trial.bytes <= self.bytes


class Search:
    """The tables predict each plan's drop and size. Every trial corrects both predictions."""

    def __init__(self, bench: Bench, budget: Budget) -> None:
        self.bench, self.budget = bench, budget
        if budget.bytes < inf:
            _check_size(bench, {layer.name: SMALLEST for layer in bench.layers}, budget.bytes)
        advance = bench.progress.stage("measuring each layer's sensitivity", MEASURING_WORK)
        self.options = measure_options(
            bench.layers, bench.samples.fitting, bench.measure, bench.costs.ms, advance
        )
        self.planner = Planner(self.options)
        self.drop_ratio = FIRST_GUESS
        eight_bits = self.planner.uniform(BYTES)
        likeness = bench.likeness(self.options.plan(eight_bits.picks))
        # The bytes of scales and tables, as first estimated and as the last trial had them.
        self.first_other_bytes = self.other_bytes = bench.costs.bytes(likeness) - eight_bits.bytes
        self.tried: list[dict[str, float]] = []
        self.best: tuple[Candidate, Trial] | None = None

    def run(self, effort: Effort) -> Trial:
        self._try_plans(QUICK, USUAL_TRIALS, MOST_TRIALS)
        if effort != QUICK:
            self._try_plans(effort, MOST_THOROUGH_TRIALS, MOST_THOROUGH_TRIALS)
        if self._chosen().bytes > self.budget.bytes:
            self._try(self.planner.uniform(SMALLEST), effort)
        if (size := self._chosen().bytes) > self.budget.bytes:
            raise _too_large(self.budget.bytes, size)
        if self.budget.drop_is_promised and not self.budget.allows(self._chosen()):
            safest = self._try_safest(effort)
            if not self.budget.allows(self._chosen()):
                raise self._refusal(safest)
        return self._chosen()

    def curve(self) -> list[dict[str, float]]:
        """The least time that is predicted for each of a range of drops."""
        assert self.best
        chosen, trial = self.best
        ratio = trial.fidelity.drop / (chosen.drop or 1) or self.drop_ratio
        middle = trial.fidelity.drop or self.budget.drop
        drops = np.geomspace(middle / 20, middle * 10, CURVE_POINTS)
        found = filter(None, (self.planner.cheapest(drop / ratio) for drop in drops))
        return [{"ms": x.ms - chosen.ms + trial.ms, "drop": x.drop * ratio} for x in found]

    def _chosen(self) -> Trial:
        assert self.best
        return self.best[1]

    def _try_plans(self, effort: Effort, usual: int, most: int) -> None:
        seen: list[list[int]] = []
        for number in range(most):
            most_drop = AIM * self.budget.drop / self.drop_ratio
            candidate = self.planner.cheapest(most_drop, self.budget.bytes - self.other_bytes)
            candidate = candidate or self._most_accurate()
            is_settled = number and self._is_settled(candidate, number >= usual)
            if is_settled or candidate.picks.tolist() in seen:
                return
            seen.append(candidate.picks.tolist())
            trial = self._try(candidate, effort)
            self.other_bytes = trial.bytes - candidate.bytes
            if candidate.drop > 0:
                ratio = max(trial.fidelity.likely_worst_drop / candidate.drop, 1e-3)
                overshoots = trial.fidelity.likely_worst_drop > self.budget.drop
                self.drop_ratio = ratio * (1 + 0.1 * number * overshoots)  # ever more cautious

    def _try_safest(self, effort: Effort) -> Trial:
        """The most accurate plan that fits.

        It does not depend on the budget of accuracy, so a refusal can promise its result.
        """
        self.other_bytes = self.first_other_bytes
        for _ in range(USUAL_TRIALS):
            candidate = self._most_accurate()
            if (trial := self._try(candidate, effort)).bytes <= self.budget.bytes:
                return trial
            self.other_bytes = 1.05 * (trial.bytes - candidate.bytes)
        return self._try(self.planner.uniform(SMALLEST), effort)

    def _try(self, candidate: Candidate, effort: Effort) -> Trial:
        plan = self.options.plan(candidate.picks)
        trial = self.bench.run(plan, effort, f"trying plan {len(self.tried) + 1}")
        self.tried.append({"ms": trial.ms, "drop": trial.fidelity.drop, "bytes": trial.bytes})
        if self.best is None or self._rank(candidate, trial) <= self._rank(*self.best):
            self.best = candidate, trial
        return trial

    def _most_accurate(self) -> Candidate:
        found = self.planner.most_accurate(self.budget.bytes - self.other_bytes)
        return found or self.planner.uniform(SMALLEST)

    def _is_settled(self, candidate: Candidate, has_tried_enough: bool) -> bool:
        assert self.best
        best, trial = self.best
        if not self.budget.allows(trial):
            return has_tried_enough and trial.bytes <= self.budget.bytes < inf
        return has_tried_enough or candidate.cost > (1 - WORTHWHILE_SAVING) * best.cost

    def _rank(self, candidate: Candidate, trial: Trial) -> tuple[float, float, float]:
        """Lower is better: first by the excess of bytes, then by that of drop, then by cost."""
        return (
            max(trial.bytes, self.budget.bytes),
            max(trial.fidelity.likely_worst_drop, self.budget.drop),
            candidate.cost,
        )

    def _refusal(self, nearest: Trial) -> QCompileError:
        budget, drop = self.budget, _rounded_up(nearest.fidelity.likely_worst_drop)
        within = f" in {budget.bytes:,} bytes" if budget.bytes < inf else ""
        message = (
            f"no plan loses at most {budget.drop:g} points{within}; "
            f"the nearest that can be met is --max-drop {drop:g}"
        )
        if within and (larger := self.planner.smallest(AIM * budget.drop / self.drop_ratio)):
            message += f", or about --max-bytes {ceil(larger.bytes + self.other_bytes)}"
        return QCompileError(message)


def usual_work(effort: Effort) -> float:
    """Of a search, in the units of `Progress`."""
    learning = 0 if effort == QUICK else MOST_THOROUGH_TRIALS * effort.work
    return MEASURING_WORK + USUAL_TRIALS * QUICK.work + learning


def run_uniform(bench: Bench, widths: Widths, most_bytes: float, effort: Effort) -> Trial:
    """With no search: the given widths for all but the delicate layers."""
    plan = bench.uniform_plan(widths)
    if most_bytes < inf:
        _check_size(bench, plan, most_bytes)
    trial = bench.run(plan, effort, "quantizing")
    if trial.bytes > most_bytes:
        raise _too_large(most_bytes, trial.bytes)
    return trial


def _check_size(bench: Bench, plan: Plan, most_bytes: float) -> None:
    """Refuse, before any long work, a size that this plan would exceed."""
    if (size := bench.costs.bytes(bench.likeness(plan))) > most_bytes:
        raise _too_large(most_bytes, size)


def _too_large(most_bytes: float, size: int) -> QCompileError:
    return QCompileError(
        f"the model does not fit in {most_bytes:,} bytes; "
        f"the nearest that can be met is --max-bytes {size}"
    )


def _rounded_up(points: float) -> float:
    """To two significant digits."""
    return float(f"{points * 1.05:.2g}")
