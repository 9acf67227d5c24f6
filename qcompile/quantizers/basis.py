"""Levels that are the sums of a learned basis, refitted by least squares at every step."""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from qcompile.quantizers.base import (
    TINY,
    ActivationQuantizer,
    Quantized,
    WeightQuantizer,
    per_filter,
    staircase,
    straight_through,
)

MOMENTUM = 0.1
FIRST_FIT_ROUNDS = 10
SAMPLE = 32768


class Basis(nn.Module):
    """A basis for each row of values. It is used rounded to a grid whose sums fit a byte."""

    vectors: Tensor  # [rows, bits]
    codes: Tensor  # [levels, bits]

    def __init__(self, rows: int, bits: int, digits: tuple[int, int], largest: int) -> None:
        super().__init__()
        self.grid = largest - bits  # rounding each term can raise their sum
        codes = torch.tensor(list(product(digits, repeat=bits)), dtype=torch.float32)
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("vectors", torch.ones(rows, bits))

    def levels(self) -> tuple[Tensor, Tensor, Tensor]:
        """Sorted integer levels [rows, levels], the code of each, and each row's scale."""
        scale = self.vectors.sum(1, keepdim=True) / self.grid
        terms = (self.vectors / scale).round().clamp(min=1)
        levels, order = (terms[:, None] * self.codes).sum(2).sort(dim=1, stable=True)
        return levels, self.codes[order], scale

    @torch.no_grad()
    def start(self, x: Tensor) -> None:
        powers = 2.0 ** torch.arange(self.codes.shape[1], device=x.device)
        spread = 2 * x.square().mean(1, keepdim=True).sqrt()
        self.vectors.copy_(torch.where(spread > TINY, spread, 1.0) * powers / powers.sum())
        for _ in range(FIRST_FIT_ROUNDS):
            self.refit(x, momentum=1.0)

    @torch.no_grad()
    def refit(self, x: Tensor, momentum: float = MOMENTUM) -> None:
        """Move towards the basis that best explains `x[rows, values]` by its nearest codes."""
        levels, codes, scale = self.levels()
        nearest = torch.searchsorted(midpoints(levels) * scale, x.contiguous(), right=True)
        counts = torch.zeros_like(levels).scatter_add_(1, nearest, torch.ones_like(x))
        sums = torch.zeros_like(levels).scatter_add_(1, nearest, x)
        # A slight pull to the old basis keeps the system solvable when a bit is never used.
        pull = 1e-4 * x.shape[1] * torch.eye(codes.shape[2], device=x.device)
        gram = codes.mT @ (counts[..., None] * codes) + pull
        fitted = torch.linalg.solve(
            gram, codes.mT @ sums[..., None] + pull @ self.vectors[..., None]
        )
        self.vectors.lerp_(fitted[..., 0].abs().clamp(min=TINY), momentum)


def midpoints(levels: Tensor) -> Tensor:
    return (levels[:, 1:] + levels[:, :-1]) / 2


class BasisWeights(WeightQuantizer):
    """Each filter has its own basis, with digits -1 and +1."""

    def __init__(self, weight: Tensor, bits: int) -> None:
        super().__init__()
        self.basis = Basis(len(weight), bits, (-1, 1), largest=127).to(weight.device)
        self.basis.start(weight.flatten(1))

    def forward(self, weight: Tensor) -> Quantized:
        if self.training:
            self.basis.refit(weight.flatten(1))
        levels, _, scale = self.basis.levels()
        steps = weight.flatten(1) / scale
        values = staircase(steps, midpoints(levels).T[..., None], levels.T[..., None])
        values = straight_through(steps, values).reshape(weight.shape)
        return Quantized(values, per_filter(scale, weight), levels)


class BasisActivations(ActivationQuantizer):
    """One basis for the layer, with digits 0 and 1."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.basis = Basis(1, bits, (0, 1), largest=255)

    def observe(self, x: Tensor) -> None:
        sample = x[: max(1, SAMPLE // x[0].numel())].reshape(1, -1).float().clamp(min=0)
        self.basis.refit(sample) if self.seen else self.basis.start(sample)

    def quantize(self, x: Tensor) -> Quantized:
        levels, _, scale = self.basis.levels()
        steps = x / scale.squeeze()
        values = staircase(steps, midpoints(levels)[0], levels[0])
        soft = functional.hardtanh(steps, 0, float(levels.max()))
        return Quantized(straight_through(soft, values), scale.squeeze(), levels[0])
