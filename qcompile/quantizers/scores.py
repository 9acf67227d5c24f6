"""Parameters that choose among fixed levels by a free score for each."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from qcompile.quantizers.base import TINY, Quantized, WeightQuantizer, integer_levels

Projection = Literal["softmax", "exact-softmax", "sparsemax", "hardmax"]
_LOWEST_LOGIT = -30.0  # keeps the softmax clear of denormal numbers, which are slow
_OUT_OF_CONTEST = 1e30


def softmax(scores: Tensor, beta: float) -> Tensor:
    """The entropic projection of `beta * scores` onto the simplex, along the first axis."""
    weights = (scores - scores.amax(0)).mul_(beta).clamp_(min=_LOWEST_LOGIT).exp_()
    return weights.div_(weights.sum(0))


def sparsemax(scores: Tensor, beta: float) -> Tensor:
    """The Euclidean projection of `beta * scores` onto the simplex, along the first axis."""
    scores = (scores - scores.amax(0)).mul_(beta)
    # Each round drops at least one more level from the support, or has converged.
    threshold = (scores.sum(0) - 1) / len(scores)
    support = torch.empty_like(scores)
    for _ in range(len(scores) - 1):
        size = torch.gt(scores, threshold, out=support).sum(0)
        threshold = support.mul_(scores).sum(0).sub_(1).div_(size)
    return scores.sub_(threshold).clamp_(min=0)


def hardmax(scores: Tensor) -> Tensor:
    """One-hot along the first axis. Ties go to the highest level, as sign(0) = +1."""
    chosen = torch.ge(scores, scores.amax(0), out=torch.empty_like(scores))
    for level in range(len(scores) - 1):
        chosen[level] *= 1 - chosen[level + 1 :].amax(0)
    return chosen


class _Expectation(torch.autograd.Function):
    """`project(beta * scores) . levels`."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, levels: Tensor, beta: float, kind: Projection) -> Tensor:
        project = sparsemax if kind == "sparsemax" else softmax
        shares = hardmax(scores) if kind == "hardmax" else project(scores, beta)
        mean = _mean_level(shares, levels)
        ctx.save_for_backward(scores, levels, shares, mean)
        ctx.beta, ctx.kind = beta, kind
        return mean

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        scores, levels, shares, mean = ctx.saved_tensors
        if ctx.kind == "softmax":  # I - uu', which unlike the Jacobian survives saturation
            slope = (shares * mean).neg_().add_(levels)
        elif ctx.kind == "exact-softmax":
            slope = (levels - mean).mul_(shares)
        elif ctx.kind == "sparsemax":
            support = shares.sign()
            slope = (levels - _mean_level(support, levels) / support.sum(0)).mul_(support)
        else:  # straight through between the two best levels, while their scores are close
            contest = shares - hardmax(scores.add(shares, alpha=-_OUT_OF_CONTEST))
            close = (contest * scores).sum(0).le_(1)
            slope = contest.mul_(_mean_level(contest, levels).mul_(close).div_(2))
        return slope.mul_(gradient * ctx.beta), None, None, None


def _mean_level(shares: Tensor, levels: Tensor) -> Tensor:
    total = torch.zeros_like(shares[0])
    for share, level in zip(shares, levels.flatten().tolist(), strict=True):
        total.add_(share, alpha=level)
    return total


class ScoredParameter(WeightQuantizer):
    """In training the mean level under the projected scores; in eval mode the best level."""

    levels: Tensor

    def __init__(
        self, start: Tensor, levels: Sequence[float], projection: Projection, spread: float
    ) -> None:
        """The scores start by favouring the level nearest to `start`, by at most about `spread`."""
        super().__init__()
        integers, self.scale = integer_levels(sorted(levels))
        self.register_buffer("levels", start.new_tensor(integers), persistent=False)
        self.projection, self.beta = projection, 1.0
        position = start.detach() / start.detach().abs().max().clamp(min=TINY)
        distances = (position - self._levels_like(start) / self.levels.abs().max()).square()
        self.scores = nn.Parameter((distances.mean(0) - distances) * spread / 2)

    def forward(self, weight: Tensor) -> Quantized:
        levels = self._levels_like(weight)
        if self.training:
            values = _Expectation.apply(self.scores, levels, self.beta, self.projection)
        else:
            values = _mean_level(hardmax(self.scores.detach()), levels)
        return Quantized(values, self.scale, self.levels)

    def _levels_like(self, weight: Tensor) -> Tensor:
        return self.levels.view(-1, *[1] * weight.dim())
