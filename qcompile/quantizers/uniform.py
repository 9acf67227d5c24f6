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
    by_channel,
    per_channel,
    per_filter,
    sign,
    staircase,
    straight_through,
)
from qcompile.quantizers.ranges import Survey, least_error_clip, least_error_steps


def rounded(x: Tensor) -> Tensor:
    return straight_through(x, x.detach().round())


class Grid(NamedTuple):
    """`x * gain + offset` is rounded into [lo, hi], and then stands for itself times `scale`.

    A tensor holds one value, or one for each channel.
    """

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
        steps = x * _broadcasting(gain, x)
        steps = steps if offset is None else steps + _broadcasting(offset, x)
        return Quantized(rounded(functional.hardtanh(steps, lo, hi)), scale, range(lo, hi + 1))

    def freeze(self, x: Node) -> Node:
        gain, offset, lo, hi, _ = self.grid()
        shift = 0 if offset is None else to_array(offset)
        return ops.Round(lo, hi)(ops.Affine(to_array(torch.as_tensor(gain)), shift)(x))


def _broadcasting(value: Tensor | float, x: Tensor) -> Tensor | float:
    return per_channel(value, x) if isinstance(value, Tensor) and value.dim() else value


class SurveyedActivations(UniformActivations):
    """For grids that are fitted to all of the calibration batches so far."""

    survey: Survey | None = None

    def surveyed(self, x: Tensor) -> Survey:
        """Add a batch to the survey, which starts afresh if no batch counts as seen."""
        random = torch.Generator().manual_seed(int(self.seen))
        batch = Survey.of(by_channel(x), random)
        is_fresh = self.survey is None or not self.seen
        self.survey = batch if is_fresh else Survey.joined([self.survey, batch], random)  # type: ignore[list-item]
        return self.survey


class UnitActivations(SurveyedActivations):
    """Clips to [0, 1]. With `rescale`, the 1 is the best clip for the first data that it sees."""

    unit: Tensor | None
    needs_data = False

    def __init__(self, bits: int, rescale: bool = False) -> None:
        super().__init__()
        self.bits, self.steps = bits, 2**bits - 1
        self.register_buffer("unit", torch.ones(()) if rescale else None)

    def observe(self, x: Tensor) -> None:
        if self.unit is not None and not self.seen:
            clip = least_error_clip(self.surveyed(x.clamp(min=0)), self.bits)
            self.unit.fill_(clip.step * self.steps)
            self.survey = None

    def grid(self) -> Grid:
        unit = float(self.unit) if self.unit is not None and self.seen else 1.0
        return Grid(self.steps / unit, None, 0, self.steps, unit / self.steps)


class RangeActivations(SurveyedActivations):
    """Covers a range that has zero on its grid.

    Calibration finds the range of least error. Training follows the running mean of each batch's
    minimum and maximum. With `channels`, each channel's range is a multiple of its own unit.
    """

    range: Tensor
    units: Tensor | None

    def __init__(self, bits: int, channels: int | None = None, momentum: float = 0.05) -> None:
        super().__init__()
        self.bits, self.steps, self.momentum = bits, 2**bits - 1, momentum
        self.register_buffer("range", torch.tensor([0.0, 1.0]))
        self.register_buffer("units", torch.ones(channels) if channels else None)

    def observe(self, x: Tensor) -> None:
        if self.calibrating:
            self._fit(self.surveyed(x))
            return
        self.survey, share = None, max(self.momentum, 1 / (int(self.seen) + 1))
        if self.units is not None:
            largest = by_channel(x).abs().amax(0).float()
            self.units.lerp_(largest + 1e-3 * largest.mean() + TINY, share)
            x = x / per_channel(self.units, x)
        extremes = torch.stack([x.amin().clamp(max=0), x.amax().clamp(min=0)])
        self.range.lerp_(extremes.float(), share)

    def _fit(self, survey: Survey) -> None:
        if self.units is None:
            clip = least_error_clip(survey, self.bits)
        else:
            importance = survey.hedged(survey.pixels.std(0, correction=0)) ** -2
            clips = [
                (least_error_clip(survey, self.bits, 0, u, importance), u) for u in survey.spans()
            ]
            clip, units = min(clips, key=lambda pair: pair[0])
            self.units.copy_(units)
        self.range.copy_(torch.tensor([clip.lo, clip.lo + self.steps]) * clip.step)

    def grid(self) -> Grid:
        low, high = self.range.tolist()
        step = (high - low if high - low > TINY else 1.0) / self.steps
        lo, scale = round(low / step), step if self.units is None else step * self.units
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
    """Maps a learned interval to [0, 1] or, with `rescale`, to the width that it first had."""

    def __init__(self, bits: int, rescale: bool = False) -> None:
        super().__init__()
        self.steps, self.interval, self.rescale = 2**bits - 1, _Interval(), rescale

    def observe(self, x: Tensor) -> None:
        if not self.seen:
            self.interval.fit(x.clamp(min=0), self.steps)

    def grid(self) -> Grid:
        gain, offset = self.interval.gain_and_offset()
        width = float(self.interval.unit) if self.rescale else 1.0
        return Grid(gain * self.steps, offset * self.steps, 0, self.steps, width / self.steps)


class IntervalWeights(WeightQuantizer):
    """Maps a learned interval of magnitudes to [0, 1], bent by a learned exponent.

    With `rescale`, the result is stretched back to the width that the interval first had.
    """

    def __init__(self, weight: Tensor, bits: int, rescale: bool = False) -> None:
        super().__init__()
        self.rescale = rescale
        self.steps, self.interval = 2 ** (bits - 1) - 1, _Interval().to(weight.device)
        self.interval.fit(weight.abs(), self.steps)
        self.log_exponent = nn.Parameter(torch.zeros(()))

    def forward(self, weight: Tensor) -> Quantized:
        gain, offset = self.interval.gain_and_offset()
        position = (weight.abs() * gain + offset).clamp(1e-6, 1)  # a power of 0 has no gradient
        values = rounded(sign(weight) * position ** self.log_exponent.exp() * self.steps)
        width = self.interval.unit if self.rescale else 1.0
        return Quantized(values, width / self.steps, range(-self.steps, self.steps + 1))


class TanhWeights(WeightQuantizer):
    """Squashes by tanh into [-1, 1]. The levels are odd, so none is zero.

    With `rescale`, each filter then takes the scale that brings it nearest to its real weights.
    """

    def __init__(self, bits: int, rescale: bool = False) -> None:
        super().__init__()
        self.steps, self.rescale = 2**bits - 1, rescale

    def forward(self, weight: Tensor) -> Quantized:
        squashed = weight.tanh()
        unit = squashed / (2 * squashed.abs().max().clamp(min=TINY)) + 0.5
        values = 2 * rounded(unit * self.steps) - self.steps
        scale: Tensor | float = 1 / self.steps
        if self.rescale:
            real, whole = weight.detach().flatten(1), values.detach().flatten(1)
            best = (real * whole).sum(1) / whole.square().sum(1)
            scale = per_filter(best.clamp(min=TINY), weight)
        return Quantized(values, scale, range(-self.steps, self.steps + 1, 2))


class SymmetricWeights(WeightQuantizer):
    """Spreads each filter's largest magnitude over the signed integers.

    Given the `first` weights, it clips each filter at the share of that which suited them best.
    """

    share: Tensor | None

    def __init__(self, bits: int, first: Tensor | None = None) -> None:
        super().__init__()
        self.steps, share = 2 ** (bits - 1) - 1, None
        if first is not None:
            filters, levels = first.detach().flatten(1)[None], range(-self.steps, self.steps + 1)
            step = least_error_steps(filters, torch.ones_like(filters[:, :1]), levels)[0][0]
            share = (step * self.steps / filters[0].abs().amax(1).clamp(min=TINY)).clamp(max=1)
        self.register_buffer("share", share)

    def forward(self, weight: Tensor) -> Quantized:
        largest = weight.detach().abs().amax(tuple(range(1, weight.dim())))
        largest = largest if self.share is None else largest * self.share
        scale = per_filter(largest.clamp(min=TINY) / self.steps, weight)
        steps = weight / scale
        values = straight_through(steps, steps.detach().round().clamp(-self.steps, self.steps))
        return Quantized(values, scale, range(-self.steps, self.steps + 1))


class HalfWaveActivations(ActivationQuantizer):
    """Zero for x <= 0, else the nearest of three steps fitted to half a unit Gaussian."""

    STEP = 0.538

    def quantize(self, x: Tensor) -> Quantized:
        cuts = x.new_tensor([torch.finfo(x.dtype).tiny, 1.5 * self.STEP, 2.5 * self.STEP])
        values = staircase(x, cuts, x.new_tensor([0, 1, 2, 3]))
        soft = functional.hardtanh(x / self.STEP, 0, 3)
        return Quantized(straight_through(soft, values), self.STEP, range(4))
