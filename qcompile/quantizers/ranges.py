"""Finds the evenly spaced grid that loses least of some activations or weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

NEGLIGIBLE = 1e-20
SURVEYED_BATCHES, SURVEYED_PIXELS, SCORED_VALUES = 64, 4096, 1 << 17
CLIPS = torch.logspace(-2, 0, 40).tolist()  # as shares of the largest value
CLIPPING_PENALTY_PER_BIT = 0.25
"""With many bits only rare, strong features are clipped, which does more harm than its size."""
HEADROOM = 1.5
"""Other samples will reach further than these, by about this factor."""
SHARES_BELOW_ZERO = (0.5, 0.25, 0.1)


@dataclass(frozen=True)
class Survey:
    """A summary of some batches of activations, on the CPU."""

    pixels: Tensor  # [pixels, channels], drawn at random
    extremes: Tensor  # [batches, 2, channels]: the least and greatest values, which a draw misses
    total: int  # the pixels that there were

    @classmethod
    def of(cls, pixels: Tensor, random: torch.Generator, kept: int = SURVEYED_PIXELS) -> "Survey":
        """Of one batch, shaped [pixels, channels]."""
        drawn = pixels[draw(len(pixels), kept, random).to(pixels.device)].float().cpu()
        extremes = torch.stack([pixels.amin(0), pixels.amax(0)]).float().cpu()
        return cls(drawn[torch.randperm(len(drawn), generator=random)], extremes[None], len(pixels))

    @classmethod
    def joined(cls, parts: Sequence["Survey"], random: torch.Generator) -> "Survey":
        """No larger than a survey of `SURVEYED_BATCHES` batches, however many there were."""
        total = sum(part.total for part in parts)
        pixels = torch.cat([x.pixels[: 1 + SURVEYED_PIXELS * x.total // total] for x in parts])
        extremes = torch.cat([part.extremes for part in parts])
        if len(extremes) > SURVEYED_BATCHES:
            least, most = (extremes[:, side].sort(0).values for side in (0, 1))
            extremes = torch.stack([least[:SURVEYED_BATCHES], most[-SURVEYED_BATCHES:]], 1)
        return cls(pixels[torch.randperm(len(pixels), generator=random)], extremes, total)

    @property
    def bounds(self) -> Tensor:
        """Each channel's least value, and then its greatest."""
        return torch.stack([self.extremes.amin((0, 1)), self.extremes.amax((0, 1))])

    @property
    def is_signed(self) -> bool:
        return bool(self.extremes.min() < 0)

    def spread(self, centre: Tensor) -> Tensor:
        """How far each channel strays from `centre`, with more regard for its tails."""
        usual = (self.pixels - centre).double().square().square().mean(0)
        tails = (self.extremes - centre).double().square().square().sum((0, 1))
        return self.hedged((usual + tails / self.total).pow(0.25))

    def spans(self) -> list[Tensor]:
        """Each channel's full range, for each of a few places that zero may have on the grid."""
        least, most = self.bounds
        shares = SHARES_BELOW_ZERO if self.is_signed else SHARES_BELOW_ZERO[:1]
        return [self.hedged(torch.maximum(most / (1 - below), -least / below)) for below in shares]

    def hedged(self, sizes: Tensor) -> Tensor:
        """A channel that is quiet in a few samples may not be so in others."""
        typical = sizes[sizes > NEGLIGIBLE].median().nan_to_num(1.0)
        return (sizes + typical / self.total**0.5).float()


def draw(total: int, count: int, random: torch.Generator) -> Tensor:
    """Up to `count` different numbers below `total`, in order: one from each equal stretch."""
    if count >= total:
        return torch.arange(total)
    edges = torch.arange(count + 1) * total // count
    return edges[:-1] + torch.randint(total, (count,), generator=random) % edges.diff()


class Clip(NamedTuple):
    """A grid of the integers from `lo` up, each `step` apart."""

    error: float
    step: float
    lo: int


def least_error_clip(
    survey: Survey,
    bits: int,
    centre: Tensor | float = 0.0,
    units: Tensor | float = 1.0,
    importance: Tensor | float = 1.0,
) -> Clip:
    """The best grid for `(x - centre) / units`. It holds zero exactly.

    A tensor has a value for each channel. `importance` weighs the squared errors of `x`.
    """
    channels, top = survey.pixels.shape[1], 2**bits - 1
    pixels = survey.pixels[: max(64, SCORED_VALUES // channels)]
    values = (torch.cat([pixels, survey.extremes.flatten(0, 1), survey.bounds]) - centre) / units
    values[-2:] *= HEADROOM
    shares = torch.full((len(values),), 1 / survey.total)
    shares[: len(pixels)] = 1 / len(pixels)
    costs = torch.ones(channels) * importance * units * units
    least, most = min(float(values.min()), 0.0), max(float(values.max()), 0.0)

    def clipped_at(share: float) -> Clip:
        limit = share * max(most, -least)
        low, high = max(least, -limit), min(most, limit)
        step = (high - low) / top if high - low > NEGLIGIBLE else 1.0
        lo = round(low / step)
        steps = values / step
        inside = steps.clamp(lo, lo + top)
        errors = inside.round().sub_(inside).square_()
        errors.add_(steps.sub_(inside).square_(), alpha=max(1, CLIPPING_PENALTY_PER_BIT * bits))
        return Clip(float(shares @ errors @ costs) * step**2, step, lo)

    coarse = min(range(1, len(CLIPS), 4), key=lambda index: clipped_at(CLIPS[index]))
    return min(map(clipped_at, CLIPS[max(0, coarse - 2) : coarse + 3]))


def weight_levels(bits: int) -> range:
    """The signed integers, but for -128, which some 8-bit multiply instructions cannot take."""
    return range(max(-(2 ** (bits - 1)), -127), 2 ** (bits - 1))


def least_error_steps(
    weight: Tensor, energy: Tensor, levels: range, tries: int = 16
) -> tuple[Tensor, Tensor]:
    """Each filter's best step, and its squared error weighted by its inputs' `energy`.

    `weight` is [groups, filters, fan-in] and `energy` [groups, 1, fan-in].
    """
    lo, hi = levels[0], levels[-1]
    widest = torch.maximum(weight.amax(2) / hi, weight.amin(2) / lo)
    widest = torch.where(widest > NEGLIGIBLE, widest, 1.0)
    narrowest_share = min(0.9, 0.1 * len(levels) ** 0.4)  # with many levels, clips gain little
    steps = widest * torch.linspace(narrowest_share, 1, tries, device=weight.device).view(-1, 1, 1)

    def error(step: Tensor) -> Tensor:
        scaled = weight / step[..., None]
        misses = scaled.clamp(lo, hi).round_().sub_(scaled).square_()
        return (misses @ energy.mT)[..., 0] * step.square()

    errors, best = torch.stack([error(step) for step in steps]).min(0, keepdim=True)
    return steps.gather(0, best)[0], errors[0]
