"""Real weights beside a discrete copy, which is what eval mode uses and what ships."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcompile.quantizers.base import TINY, Quantized, WeightQuantizer, staircase

MOST_ROUNDS = 100
STARTS = 16


def project(target: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Levels Q and a scale for which `scale * Q` is near `target`.

    Choosing Q for the scale and the scale for Q never moves further off, but stops at the first
    local optimum; so it starts from the best of several scales.
    """

    def nearest(scale: Tensor) -> Tensor:
        return staircase(target, (levels[1:] + levels[:-1]) / 2 * scale, levels)

    def fitted_scale(values: Tensor) -> Tensor:
        return ((target * values).sum() / values.square().sum().clamp(min=1)).clamp(min=TINY)

    widest = target.abs().max().clamp(min=TINY) / levels.abs().max()
    values = min(
        (nearest(widest * start / STARTS) for start in range(1, STARTS + 1)),
        key=lambda start: float((target - fitted_scale(start) * start).square().sum()),
    )
    for _ in range(MOST_ROUNDS):
        previous, values = values, nearest(fitted_scale(values))
        if torch.equal(previous, values):
            break
    return values, fitted_scale(values)


class ProjectedWeights(WeightQuantizer):
    levels: Tensor
    values: Tensor
    scale: Tensor
    dual: Tensor  # the scaled dual variable of the constraint that the two copies agree
    energy: Tensor  # the first weights' sum of squares, to which the penalty is relative

    def __init__(self, weight: Tensor, levels: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("levels", weight.new_tensor(levels), persistent=False)
        values, scale = project(weight.detach(), self.levels)
        self.register_buffer("values", values)
        self.register_buffer("scale", scale)
        self.register_buffer("dual", torch.zeros_like(weight))
        self.register_buffer("energy", weight.detach().square().sum().clamp(min=TINY))

    @property
    def discrete(self) -> Tensor:
        return self.values * self.scale

    def forward(self, weight: Tensor) -> Quantized:
        if self.training:
            return Quantized(weight, 1.0, self.levels)
        if not self.dual.any():  # no round has ended, so the copy knows nothing of the training
            return Quantized(*project(weight.detach(), self.levels), self.levels)
        return Quantized(self.values, self.scale, self.levels)
