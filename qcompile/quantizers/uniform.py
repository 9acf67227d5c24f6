"""Evenly spaced levels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qcompile.frontend.torch.value import to_array
from qcompile.ir import Node, ops
from qcompile.quantizers.base import (
    TINY,
    ActivationQuantizer,
    Quantized,
    WeightQuantizer,
    per_filter,
    sign,
    staircase,
    straight_through,
)


def rounded(x: Tensor) -> Tensor:
    return straight_through(x, x.detach().round())


class Grid(NamedTuple):
    """`x * gain + offset` is rounded into [lo, hi], and then stands for itself times `scale`."""

    gain: Tensor | float
    offset: Tensor | None
    lo: int
    hi: int
    scale: Tensor | float


class UniformActivations(ActivationQuantizer):
    """Rounds to the grid that a subclass supplies."""

    def grid(self) -> Grid:
        raise NotImplementedError

    def quantize(self, x: Tensor) -> Quantized:
        gain, offset, lo, hi, scale = self.grid()
        steps = x * gain if offset is None else x * gain + offset
        return Quantized(rounded(functional.hardtanh(steps, lo, hi)), scale, range(lo, hi + 1))

    def freeze(self, x: Node) -> Node:
        gain, offset, lo, hi, _ = self.grid()
        shift = 0 if offset is None else to_array(offset)
        return ops.Round(lo, hi)(ops.Affine(to_array(torch.as_tensor(gain)), shift)(x))


class UnitActivations(UniformActivations):
    """Clips to [0, 1]."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.steps = 2**bits - 1

    def grid(self) -> Grid:
        return Grid(float(self.steps), None, 0, self.steps, 1 / self.steps)


class RangeActivations(UniformActivations):
    """Covers the running mean of each batch's minimum and maximum, with zero on the grid."""

    range: Tensor

    def __init__(self, bits: int, momentum: float = 0.05) -> None:
        super().__init__()
        self.steps, self.momentum = 2**bits - 1, momentum
        self.register_buffer("range", torch.tensor([0.0, 1.0]))

    def observe(self, x: Tensor) -> None:
        extremes = torch.stack([x.amin().clamp(max=0), x.amax().clamp(min=0)])
        self.range.lerp_(extremes.float(), max(self.momentum, 1 / (int(self.seen) + 1)))

    def grid(self) -> Grid:
        low, high = self.range.tolist()
        scale = (high - low if high - low > TINY else 1.0) / self.steps
        lo = round(low / scale)
        return Grid(1 / scale, None, lo, lo + self.steps, scale)


class _Interval(nn.Module):
    """A learned interval, held in units of its first width so that one learning rate suits all."""

    unit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("unit", torch.ones(()))
        self.start = nn.Parameter(torch.zeros(()))
        self.log_width = nn.Parameter(torch.zeros(()))

    @torch.no_grad()
    def fit(self, magnitudes: Tensor, steps: int) -> None:
        """Start from the [0, top] whose grid has the least squared error."""
        sample = magnitudes.flatten()[:: max(1, magnitudes.numel() // 16384) | 1].float()
        tops = torch.linspace(0.05, 1, 40, device=sample.device)[:, None] * sample.max()
        step = tops.clamp(min=TINY) / steps
        errors = ((sample / step).round().clamp(max=steps) * step - sample).square().sum(1)
        best = tops[errors.argmin(), 0]
        self.unit.copy_(torch.where(best > TINY, best, 1.0))

    def gain_and_offset(self) -> tuple[Tensor, Tensor]:
        """Those that map the interval to [0, 1]."""
        narrowness = (-self.log_width).exp()
        return narrowness / self.unit, -self.start * narrowness


class IntervalActivations(UniformActivations):
    """Maps a learned interval to [0, 1]."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.steps, self.interval = 2**bits - 1, _Interval()

    def observe(self, x: Tensor) -> None:
        if not self.seen:
            self.interval.fit(x.clamp(min=0), self.steps)

    def grid(self) -> Grid:
        gain, offset = self.interval.gain_and_offset()
        return Grid(gain * self.steps, offset * self.steps, 0, self.steps, 1 / self.steps)


class IntervalWeights(WeightQuantizer):
    """Maps a learned interval of magnitudes to [0, 1], bent by a learned exponent."""

    def __init__(self, weight: Tensor, bits: int) -> None:
        super().__init__()
        self.steps, self.interval = 2 ** (bits - 1) - 1, _Interval().to(weight.device)
        self.interval.fit(weight.abs(), self.steps)
        self.log_exponent = nn.Parameter(torch.zeros(()))

    def forward(self, weight: Tensor) -> Quantized:
        gain, offset = self.interval.gain_and_offset()
        position = (weight.abs() * gain + offset).clamp(1e-6, 1)  # a power of 0 has no gradient
        values = rounded(sign(weight) * position ** self.log_exponent.exp() * self.steps)
        return Quantized(values, 1 / self.steps, range(-self.steps, self.steps + 1))


class TanhWeights(WeightQuantizer):
    """Squashes by tanh into [-1, 1]. The levels are odd, so none is zero."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.steps = 2**bits - 1

    def forward(self, weight: Tensor) -> Quantized:
        squashed = weight.tanh()
        unit = squashed / (2 * squashed.abs().max().clamp(min=TINY)) + 0.5
        values = 2 * rounded(unit * self.steps) - self.steps
        return Quantized(values, 1 / self.steps, range(-self.steps, self.steps + 1, 2))


class SymmetricWeights(WeightQuantizer):
    """Spreads each filter's largest magnitude over the signed integers."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.steps = 2 ** (bits - 1) - 1

    def forward(self, weight: Tensor) -> Quantized:
        largest = weight.detach().abs().amax(tuple(range(1, weight.dim())))
        scale = per_filter(largest.clamp(min=TINY) / self.steps, weight)
        return Quantized(rounded(weight / scale), scale, range(-self.steps, self.steps + 1))


class HalfWaveActivations(ActivationQuantizer):
    """Zero for x <= 0, else the nearest of three steps fitted to half a unit Gaussian."""

    STEP = 0.538

    def quantize(self, x: Tensor) -> Quantized:
        cuts = x.new_tensor([torch.finfo(x.dtype).tiny, 1.5 * self.STEP, 2.5 * self.STEP])
        values = staircase(x, cuts, x.new_tensor([0, 1, 2, 3]))
        soft = functional.hardtanh(x / self.STEP, 0, 3)
        return Quantized(straight_through(soft, values), self.STEP, range(4))
