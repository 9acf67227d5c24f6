"""Weights of three levels."""

import torch
from torch import Tensor, nn

from qcompile.quantizers.base import TINY, Quantized, WeightQuantizer, straight_through

GRID = 127
"""Unequal levels are held to multiples of the largest over this, so that they fit int8."""


def _ternary(weight: Tensor, threshold: Tensor) -> Tensor:
    return weight.detach().sign() * (weight.detach().abs() > threshold)


class TernaryWeights(WeightQuantizer):
    """Zero below a share of the mean magnitude; the scale is the mean magnitude of the rest."""

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, weight: Tensor) -> Quantized:
        latent = weight.detach()
        values = _ternary(weight, self.threshold * latent.abs().mean())
        scale = ((latent * values).sum() / values.abs().sum().clamp(min=1)).clamp(min=TINY)
        return Quantized(straight_through(weight / scale, values), scale, (-1, 0, 1))


class TrainedTernaryWeights(WeightQuantizer):
    """Zero below a share of the largest magnitude, with learned negative and positive levels."""

    unit: Tensor

    def __init__(self, weight: Tensor, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold
        magnitudes = weight.detach().abs()
        kept = magnitudes[magnitudes >= threshold * magnitudes.max()]
        self.register_buffer("unit", kept.mean().clamp(min=TINY))  # the level of least error
        self.log_gains = nn.Parameter(weight.new_zeros(2))

    def forward(self, weight: Tensor) -> Quantized:
        signs = _ternary(weight, self.threshold * weight.detach().abs().max())
        gains = self.log_gains.exp()
        gain = torch.where(signs == 0, 1.0, torch.where(signs < 0, gains[0], gains[1]))
        # Each level gets the gradient of its weights, and scales the gradient that they get.
        real = self.unit * gain * signs + gain.detach() * (weight - weight.detach())
        step = gains.detach().max() / GRID
        negative, positive = (gains.detach() / step).round().clamp(min=1)
        values = torch.where(signs < 0, negative, positive) * signs
        levels = torch.stack([-negative, torch.zeros_like(step), positive])
        scale = self.unit * step
        return Quantized(straight_through(real / scale, values), scale, levels)
