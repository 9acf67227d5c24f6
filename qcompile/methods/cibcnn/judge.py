"""Decides whether a change to the graphs helps.

Any change flips signs all through a binary network, which moves one batch's loss up or down by
chance. So a change must win over many batches, by more than their scatter explains.
"""

from collections.abc import Callable, Sequence
from statistics import fmean, pstdev

from torch import Tensor

STANDARD_ERRORS = 2

Graphs = Sequence[Tensor]


class Judge:
    """`loss(graphs, n)` measures the `n`th of some fixed batches."""

    def __init__(self, loss: Callable[[Graphs, int], float], batches: int, start: Graphs) -> None:
        self.loss, self.best = loss, [loss(start, number) for number in range(batches)]

    def accepts(self, graphs: Graphs) -> bool:
        """True if these beat the best graphs so far, whose place they then take."""
        falls: list[float] = []
        for number, best in enumerate(self.best):
            falls.append(best - self.loss(graphs, number))
            if sum(falls) <= 0:  # most changes are bad, and are cheap to turn down early
                return False
        if fmean(falls) <= STANDARD_ERRORS * pstdev(falls) / len(falls) ** 0.5:
            return False
        self.best = [best - fall for best, fall in zip(self.best, falls, strict=True)]
        return True
