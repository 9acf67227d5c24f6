"""Scores a split with every rank taking a share, so that none waits long for the others."""

import numpy as np

from qcompile.api.evaluation import Predict, tally
from qcompile.data import Preprocess, Split
from qcompile.data.base import Subset
from qcompile.tasks import Task
from qcompile.training.ranks import Ranks


def score_together(
    predict: Predict, task: Task, split: Split, preprocess: Preprocess, ranks: Ranks
) -> dict[str, float]:
    """Every rank must call this, and each gets the whole split's metrics."""
    share = Subset(split, np.array_split(np.arange(len(split)), ranks.count)[ranks.rank])
    gathered = ranks.gather(tally(predict, task, share, preprocess))
    return task.scores([batch for tallies in gathered for batch in tallies])
