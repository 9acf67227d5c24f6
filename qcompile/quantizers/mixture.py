"""Real weights drawn to a learned codebook, and snapped to it in eval mode."""

import torch
from torch import Tensor

from qcompile.quantizers.base import TINY, Quantized, WeightQuantizer, staircase

GRID = 127
FIRST_SPREAD = 0.5
LEAST_CORRELATION = 1e-4


class MixtureWeights(WeightQuantizer):
    """Codewords live in slots, measured in units of the kept weights' RMS. Slot 0 is zero."""

    unit: Tensor
    alive: Tensor
    centres: Tensor
    spreads: Tensor
    importances: Tensor
    correlation: Tensor  # of each weight's input with its output, in magnitude
    members: Tensor  # each weight's slot
    tethers: Tensor  # each weight's codeword, the stiffness that holds it there, and 0 if pruned

    def __init__(self, weight: Tensor, slots: int) -> None:
        super().__init__()
        self.register_buffer("unit", weight.detach().square().mean().sqrt().clamp(min=TINY))
        self.register_buffer("alive", torch.arange(slots, device=weight.device) < 3)
        self.register_buffer("centres", weight.new_tensor([0, -1, 1] + [0] * (slots - 3)))
        self.register_buffer("spreads", weight.new_full((slots,), FIRST_SPREAD))
        self.register_buffer("importances", weight.new_ones(slots))
        self.register_buffer("correlation", torch.full_like(weight, 0.5))
        self.register_buffer("members", torch.zeros_like(weight, dtype=torch.long))
        self.register_buffer("tethers", weight.new_ones(3, *weight.shape))
        self.assign(weight.detach(), kept=1.0)
        self.tether()

    def forward(self, weight: Tensor) -> Quantized:
        if self.training:
            # However small, pruned weights would carry a signal, which BatchNorm would magnify.
            return Quantized(weight * self.tethers[2], 1.0, ())
        centres = self.centres[self.alive]
        step = centres.abs().max().clamp(min=TINY) / GRID
        levels = (centres / step).round().unique()
        levels = levels if len(levels) > 1 else levels.new_tensor([0, 1])
        scale = step * self.unit
        return Quantized(
            staircase(weight * self.tethers[2] / scale, (levels[1:] + levels[:-1]) / 2, levels),
            scale,
            levels,
        )

    def assign(self, weight: Tensor, kept: float) -> None:
        """Give each weight to its likeliest codeword, with zero's prior set to leave `kept`.

        Zero's density falls as 1 / |w|. Under a Gaussian's tail a large weight would stay
        however little its input tells, and weights on constant inputs would crowd out the rest.
        """
        weight = weight / self.unit

        def log_density(slot: int) -> Tensor:
            spread = self.spreads[slot]
            return (weight - self.centres[slot]).square_().div_(-2 * spread**2).sub_(spread.log())

        slots = self.alive.nonzero()[1:, 0].tolist()
        best, choice = log_density(slots[0]), torch.full_like(weight, slots[0])
        for slot in slots[1:]:
            density = log_density(slot)
            choice.lerp_(choice.new_tensor(slot), (density - best).gt_(0))
            best.clamp_(min=density)
        margin = weight.abs_().log_().add_(self.correlation.logit(LEAST_CORRELATION))
        pruned = min(round((1 - kept) * margin.numel()), margin.numel() - 1)
        least = margin.flatten().kthvalue(pruned).values if pruned else -torch.inf
        self.members.copy_(choice.mul_(margin.gt_(least)))

    def rescale(self, weight: Tensor) -> None:
        """Follow the weights, whose scale BatchNorm leaves free to drift."""
        kept = self.tethers[2]
        unit = ((weight.square() * kept).sum() / kept.sum().clamp(min=1)).sqrt()
        unit = torch.where(unit > TINY, unit, self.unit)
        self.centres *= self.unit / unit
        self.unit.copy_(unit)

    def tether(self) -> None:
        """Take up changes to the slots and their members."""
        stiffness = self.importances / (2 * (self.spreads * self.unit) ** 2)
        is_kept = torch.arange(len(stiffness), device=stiffness.device).clamp(max=1).float()
        for row, table in zip(
            self.tethers, (self.centres * self.unit, stiffness, is_kept), strict=True
        ):
            torch.take(table, self.members, out=row)

    def surprise(self, weight: Tensor) -> Tensor:
        """The weights' negative log-likelihood, by importance and less what is constant."""
        return ((weight - self.tethers[0]).square() * self.tethers[1]).sum()

    def moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation of a value of each weight, over each slot's members."""
        members, values = self.members.flatten(), values.flatten().double()
        counts = self.counts().clamp(min=1)
        mean, square = (
            members.bincount(x, len(self.alive)) / counts for x in (values, values.square())
        )
        return mean.float(), (square - mean**2).clamp(min=0).sqrt().float()

    def counts(self) -> Tensor:
        return self.members.flatten().bincount(minlength=len(self.alive))

    def delete_rare(self, least_share: float) -> None:
        """Zero and the largest of the others always stay."""
        counts = self.counts() * self.alive
        rare = counts <= least_share * self.members.numel()
        rare[0] = rare[1 + (counts + self.alive)[1:].argmax()] = False
        self.alive &= ~rare

    def split_wide(self, spreads: Tensor, least_spread: float) -> None:
        """Widest first, while slots are free."""
        ranked = (spreads * self.alive)[1:].sort(descending=True)
        wide = (1 + ranked.indices[ranked.values >= least_spread]).tolist()
        for slot, free in zip(wide, (~self.alive).nonzero()[:, 0].tolist(), strict=False):
            self.alive[free], self.spreads[free] = True, self.spreads[slot]
            self.centres[free] = self.centres[slot] + spreads[slot]
            self.centres[slot] -= spreads[slot]
