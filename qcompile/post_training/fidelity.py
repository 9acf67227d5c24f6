"""Compares a quantized model's outputs with the float model's, without labels.

Counting changed answers cannot resolve one point of accuracy from a few samples. So each measure
here estimates the points lost from the size of the errors, which every sample shows. The estimate
is quadratic in the errors, and so the layers' shares of it add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir import Graph, ops
from qcompile.post_training.frontier import Frontier, Stash
from qcompile.quantizers.ranges import NEGLIGIBLE
from qcompile.tasks import ModelInfo, task_of

Outputs = Sequence[Tensor]


class Measure(Protocol):
    """Each method gives [samples, 2]: a figure's numerator and denominator, to be summed."""

    agreement_is: str

    def drop(self, exact: Outputs, rough: Outputs) -> Tensor: ...

    def agreement(self, exact: Outputs, rough: Outputs) -> Tensor: ...


@dataclass(frozen=True)
class Fidelity:
    agreement: float  # 1 if the outputs are the same
    drop: float  # the points of accuracy that are expected to be lost
    drop_error: float  # its standard error over the samples

    @property
    def likely_worst_drop(self) -> float:
        return self.drop + self.drop_error


def compare(measure: Measure, exact: Sequence[Stash], rough: Sequence[Stash]) -> Fidelity:
    """Each argument has a stash for each of the model's outputs."""
    drops, agreements = [], []
    for pair in zip(zip(*exact, strict=True), zip(*rough, strict=True), strict=True):
        drops.append(measure.drop(*pair))
        agreements.append(measure.agreement(*pair))
    lost, weight = torch.cat(drops).double().T
    same, total = torch.cat(agreements).double().sum(0)
    drop = lost.sum() / (weight.sum() + NEGLIGIBLE)
    error = (lost - drop * weight).norm() / (weight.sum() + NEGLIGIBLE)
    figures = torch.stack([(same + NEGLIGIBLE) / (total + NEGLIGIBLE), drop, error])
    agreement, *points = figures.nan_to_num(0.0).tolist()
    return Fidelity(max(0.0, agreement), *(points if figures.isfinite().all() else (100.0, 0.0)))


def choose_measure(samples: Frontier) -> Measure:
    """The measure that suits the graph's outputs. It may look at the float model's on `samples`."""
    graph = samples.graph
    task, first = task_of(ModelInfo.of(graph)).name, graph.outputs[0].type
    if task == "detection":
        return Boxes()
    is_list_of_scores = len(graph.outputs) == 1 and first.pixels == 1
    if first.channels > 1 and (task == "segmentation" or is_list_of_scores):
        return ClassScores.fitted_to(graph, samples.first(ClassScores.SAMPLES).outputs()[0])
    return Values()


def check_finite(outputs: Sequence[Stash]) -> None:
    if not all(batch.isfinite().all() for stash in outputs for batch in stash):
        raise QCompileError(
            "the float model gives NaN or infinity for these samples; check their scale"
        )


@dataclass(frozen=True)
class ClassScores:
    """For a classifier, or each pixel of a segmenter.

    Noise flips an answer only where two classes are close, and there either is nearly as likely to
    be right. If the model's probabilities are true, the accuracy lost comes to half the KL
    divergence, which is `uncertainty * variance / 4`: the mean of 1 - sum(p^2), times the noise's
    variance among the leading classes. Models differ in how bold their scores are, so the scores
    are first scaled to make the model 80% sure on average.
    """

    is_probability: bool
    temperature: float
    uncertainty: float

    agreement_is = "the share of equal answers"
    SAMPLES, MOST_ROWS, RIVALS, CONFIDENCE = 96, 4096, 10, 0.8

    @classmethod
    def fitted_to(cls, graph: Graph, outputs: Stash) -> "ClassScores":
        op = graph.outputs[0].op
        is_probability = isinstance(op, ops.Softmax) and not op.log
        rows = (batch.flatten(0, 2) for batch in outputs)
        scores = torch.cat([x[:: 1 + len(x) * len(outputs) // cls.MOST_ROWS] for x in rows])
        scores = _logarithm(scores) if is_probability else scores
        coldest, hottest = (float(scores.std(1).mean() + NEGLIGIBLE) * x for x in (1e-2, 1e2))
        for _ in range(20):
            temperature = (coldest * hottest) ** 0.5
            shares = (scores / temperature).softmax(1)
            is_too_sure = shares.amax(1).mean() > cls.CONFIDENCE
            coldest, hottest = (temperature, hottest) if is_too_sure else (coldest, temperature)
        return cls(is_probability, temperature, float(1 - shares.square().sum(1).mean()))

    def drop(self, exact: Outputs, rough: Outputs) -> Tensor:
        true, got = (
            (_logarithm(x[0]) if self.is_probability else x[0]) / self.temperature
            for x in (exact, rough)
        )
        leading, classes = true.topk(min(self.RIVALS, true.shape[3]))
        noise = got.gather(3, classes) - leading
        shares = (leading / 2).softmax(3)  # softer, so that sure samples count too
        centred = noise - (shares * noise).sum(3, keepdim=True)
        lost = 100 * self.uncertainty / 4 * shares * centred.square()
        return _by_sample(lost, shares * (1 - shares))

    def agreement(self, exact: Outputs, rough: Outputs) -> Tensor:
        same = (exact[0].argmax(3) == rough[0].argmax(3)).float()
        return _by_sample(same, torch.ones_like(same))


class Boxes:
    """For a detector, whose outputs are each level's scores and then its box offsets.

    Scores count as a classifier's do. For boxes, a point is an error of 2% of the anchor's side.
    """

    agreement_is = "the overlap of the detections' scores"
    ERROR_OF_A_POINT = 0.02

    def drop(self, exact: Outputs, rough: Outputs) -> Tensor:
        total = torch.zeros(len(exact[0]), 2)
        levels = zip(exact[::2], rough[::2], exact[1::2], rough[1::2], strict=True)
        for scores, rough_scores, offsets, rough_offsets in levels:
            by_anchor = offsets.shape[3] // 4, -1
            shares = scores.sigmoid().unflatten(3, by_anchor)
            score_noise = (rough_scores - scores).unflatten(3, by_anchor).square()
            box_noise = (rough_offsets - offsets).unflatten(3, by_anchor).square().mean(4, True)
            lost = 100 / 4 * (1 - shares) * score_noise + box_noise / self.ERROR_OF_A_POINT**2
            weights = shares.square()  # the countless background anchors count for little
            total += _by_sample(weights * lost, weights)
        return total

    def agreement(self, exact: Outputs, rough: Outputs) -> Tensor:
        true, got = (_joined(x[::2]).sigmoid() for x in (exact, rough))
        either = torch.maximum(true, got)
        return _by_sample(torch.minimum(true, got) * either, either.square())


class Values:
    """For outputs of unknown meaning: a point is noise 30 dB below their variance."""

    agreement_is = "the share of the outputs' variance that is kept"
    NOISE_OF_A_POINT = 1e-3

    def drop(self, exact: Outputs, rough: Outputs) -> Tensor:
        noise = self._relative_noise(exact, rough)
        return _by_sample(noise / self.NOISE_OF_A_POINT, torch.ones_like(noise))

    def agreement(self, exact: Outputs, rough: Outputs) -> Tensor:
        noise = self._relative_noise(exact, rough)
        return _by_sample(1 - noise, torch.ones_like(noise))

    def _relative_noise(self, exact: Outputs, rough: Outputs) -> Tensor:
        """[samples, outputs]"""
        noises = []
        for true, got in zip(exact, rough, strict=True):
            # The second term serves an output that hardly varies within the batch.
            signal = true.var(correction=0) + 0.01 * true.square().mean() + NEGLIGIBLE
            noises.append((got - true).square().flatten(1).mean(1) / signal)
        return torch.stack(noises, 1)


def _by_sample(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.stack([x.flatten(1).sum(1) for x in (numerator, denominator)], 1)


def _joined(outputs: Outputs) -> Tensor:
    return torch.cat([output.flatten(1) for output in outputs], 1)


def _logarithm(shares: Tensor) -> Tensor:
    return shares.clamp(min=1e-37).log()
