"""One class for each sample. The model's first output holds a score for each class."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from qcompile.ir import Array
from qcompile.tasks.base import Loss, ModelInfo, Task

CLASSES_SHOWN = 3


class Classification(Task):
    name = "classification"
    labels = "a class for each sample"
    example_model = "a classifier such as resnet18"

    @classmethod
    def accepts(cls, model: ModelInfo) -> bool:
        return True

    @property
    def class_count(self) -> int:
        return prod(self.model.output_shapes[0])

    def loss(self, label_smoothing: float) -> Loss:
        from torch.nn.functional import cross_entropy

        def loss(outputs: Any, labels: Any) -> Any:
            return cross_entropy(outputs[0].flatten(1), labels, label_smoothing=label_smoothing)

        return loss

    def tally(self, outputs: Sequence[Array], labels: Array) -> tuple[int, int]:
        best = outputs[0].reshape(len(labels), -1).argmax(1)
        return int((best == labels).sum()), len(labels)

    def scores(self, tallies: Sequence[tuple[int, int]]) -> dict[str, float]:
        correct, total = map(sum, zip(*tallies, strict=True))
        return {"top1": correct / total}

    def describe(self, outputs: Sequence[Array]) -> str:
        """The likeliest classes, if the first output is a list of scores."""
        scores = outputs[0].reshape(-1).astype(np.float64)
        if outputs[0].ndim and scores.size != len(outputs[0]):
            return super().describe(outputs)
        if scores.size == 1:
            return f"{scores[0]:.6g}"
        shares = scores
        if scores.min() < 0 or abs(scores.sum() - 1) > 1e-4:  # not yet through a softmax
            shares = np.exp(scores - scores.max())
            shares /= shares.sum()
        best = np.argsort(-scores, kind="stable")[:CLASSES_SHOWN].tolist()
        return ", ".join(f"{self.class_name(label)} ({shares[label]:.1%})" for label in best)
