"""Sparse weights from a learned codebook, chosen by real weights that train in their place."""

import torch
from torch import Tensor

from qcompile.quantizers.base import TINY, Quantized, WeightQuantizer, straight_through

GRID = 127
FIRST_CENTRES = (0, -1, 1)
LOYALTY = 1.1
"""A kept weight's advantage over a pruned one. Without it the two would swap at every step."""
ENOUGH_CORRELATION = 0.03
"""Below this a weight's claim shrinks. Rewarding more would fill a filter with inputs that all
say the same."""


class MixtureWeights(WeightQuantizer):
    """Codewords live in slots, measured in units of the kept weights' RMS. Slot 0 is zero."""

    unit: Tensor
    alive: Tensor
    centres: Tensor
    spreads: Tensor  # the deviation of each slot's real weights
    correlation: Tensor  # of each weight's input with its output, in magnitude
    members: Tensor  # each weight's slot

    def __init__(self, weight: Tensor, slots: int) -> None:
        super().__init__()
        self.noise = 0.0  # in training, a kept weight strays by this many of its slot's spreads
        spare = (0,) * (slots - len(FIRST_CENTRES))
        self.register_buffer("unit", weight.new_ones(()))
        self.register_buffer("alive", torch.arange(slots, device=weight.device) < 3)
        self.register_buffer("centres", weight.new_tensor(FIRST_CENTRES + spare))
        self.register_buffer("spreads", weight.new_zeros(slots))
        self.register_buffer("correlation", torch.full_like(weight, 0.5))
        self.register_buffer("members", weight.new_zeros(weight.shape, dtype=torch.long))
        self.assign(weight, weight.numel(), weight.new_ones(slots))

    def forward(self, weight: Tensor) -> Quantized:
        step = (self.centres * self.alive).abs().max().clamp(min=TINY) / GRID
        codewords, scale = (self.centres / step).round(), step * self.unit
        if not self.training:
            levels = codewords[self.alive].unique()
            levels = levels if len(levels) > 1 else levels.new_tensor([0, 1])
            return Quantized(codewords[self.members], scale, levels)
        places, slots = self.kept()
        drawn = codewords[slots] * scale
        drawn += torch.randn_like(drawn) * self.spreads[slots] * (self.noise * self.unit)
        sampled = weight.new_zeros(weight.numel()).index_copy_(0, places, drawn)
        # Pruned weights get their gradient too, so they can grow and return.
        return Quantized(straight_through(weight, sampled.view(weight.shape)), 1.0, ())

    def kept(self) -> tuple[Tensor, Tensor]:
        """The flat places of the weights that are not pruned, and their slots."""
        members = self.members.flatten()
        places = members.nonzero()[:, 0]
        return places, members[places]

    @torch.no_grad()
    def assign(self, weight: Tensor, count: int, stretches: Tensor) -> None:
        """Keep `count` weights, give each to its nearest codeword, and refit the codewords.

        A codeword moves to the mean of its weights, times its entry in `stretches`.
        """
        claims = (
            self.correlation.clamp(max=ENOUGH_CORRELATION).sqrt_().mul_(weight).abs_().flatten()
        )
        claims[self.kept()[0]] *= LOYALTY
        places = claims.topk(count, sorted=False).indices
        kept = weight.flatten()[places]
        self.unit.copy_(kept.square().mean().sqrt().clamp(min=TINY))
        kept /= self.unit
        distances = (kept[:, None] - self.centres / stretches).abs()
        slots = distances.masked_fill_(~self.alive, torch.inf)[:, 1:].argmin(1) + 1
        members = slots.new_zeros(weight.numel()).index_copy_(0, places, slots)
        self.members.copy_(members.view(weight.shape))
        counts, mean, deviation = moments(kept, slots, len(self.alive))
        self.centres.copy_(torch.where(counts > 0, mean * stretches, self.centres))
        self.spreads.copy_(deviation)

    def delete_rare(self, least_share: float) -> None:
        """Free the slots with at most this share of the kept weights. The first three stay."""
        slots = self.kept()[1]
        rare = slots.bincount(minlength=len(self.alive)) <= least_share * len(slots)
        rare[: len(FIRST_CENTRES)] = False
        self.alive &= ~rare

    def split_wide(self, least_spread: float) -> None:
        """Widest first, while slots are free."""
        ranked = (self.spreads * self.alive)[1:].sort(descending=True)
        wide = (1 + ranked.indices[ranked.values >= least_spread]).tolist()
        for slot, free in zip(wide, (~self.alive).nonzero()[:, 0].tolist(), strict=False):
            self.alive[free] = True
            self.centres[free] = self.centres[slot] + self.spreads[slot]
            self.centres[slot] -= self.spreads[slot]


def moments(values: Tensor, slots: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `size` slots, the number, mean and deviation of its values."""
    counts = slots.bincount(minlength=size)
    mean, square = (slots.bincount(x, size) / counts.clamp(min=1) for x in (values, values**2))
    return counts, mean, (square - mean**2).clamp(min=0).sqrt()
