"""Weights and activations of one bit."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from qcompile.quantizers.base import (
    ActivationQuantizer,
    Quantized,
    WeightQuantizer,
    per_channel,
    per_filter,
    sign,
)

BINARY = (-1, 1)
Slope = Literal["box", "triangle"]
"""The gradient that stands in for sign's: 1 on [-1, 1], or max(0, 2 - 2|x|)."""


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Slope) -> Tensor:
        ctx.save_for_backward(x)
        ctx.slope = slope
        return sign(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        magnitude = ctx.saved_tensors[0].abs()
        if ctx.slope == "box":
            return magnitude.le_(1).mul_(gradient), None
        return magnitude.mul_(-2).add_(2).clamp_(min=0).mul_(gradient), None


def trainable_sign(x: Tensor, slope: Slope = "box") -> Tensor:
    return _Sign.apply(x, slope)


class SignWeights(WeightQuantizer):
    """Signs, times the mean magnitude of each filter or of the layer, or times nothing."""

    def __init__(
        self, scale: Literal["filter", "layer"] | None = None, detach_scale: bool = False
    ) -> None:
        super().__init__()
        self.scale, self.detach_scale = scale, detach_scale
        self.suspended = False  # real weights in training mode, for a first stage

    def forward(self, weight: Tensor) -> Quantized:
        if self.training and self.suspended:
            return Quantized(weight, 1.0, BINARY)
        if self.training and isinstance(weight, nn.Parameter) and weight.requires_grad:
            weight.data.clamp_(-1, 1)  # beyond this no gradient would ever bring it back
        if self.scale is None:
            return Quantized(trainable_sign(weight), 1.0, BINARY)
        magnitude = (weight.detach() if self.detach_scale else weight).abs()
        if self.scale == "filter":
            magnitude = magnitude.mean(tuple(range(1, weight.dim())))
        scale = per_filter(magnitude, weight) if self.scale == "filter" else magnitude.mean()
        return Quantized(trainable_sign(weight), scale, BINARY)


class SignActivations(ActivationQuantizer):
    """Signs; with `channels`, taken about a learned threshold for each channel."""

    signed = True

    def __init__(self, slope: Slope = "box", channels: int | None = None) -> None:
        super().__init__()
        self.slope = slope
        self.threshold = nn.Parameter(torch.zeros(channels)) if channels else None

    def quantize(self, x: Tensor) -> Quantized:
        if self.threshold is not None:
            x = x - per_channel(self.threshold, x).to(x.dtype)
        return Quantized(trainable_sign(x, self.slope), 1.0, BINARY)
