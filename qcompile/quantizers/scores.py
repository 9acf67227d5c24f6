"""Parameters that choose among fixed levels by a free score for each."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from qcompile.quantizers.base import TINY, Quantized, WeightQuantizer, integer_levels

Projection = Literal["softmax", "exact-softmax", "sparsemax", "hardmax"]
_LOWEST_LOGIT = -30.0  # keeps the softmax clear of denormal numbers, which are slow


def softmax(scores: Tensor) -> Tensor:
    """The entropic projection onto the simplex, along the first axis."""
    weights = (scores - scores.amax(0)).clamp_(min=_LOWEST_LOGIT).exp_()
    return weights.div_(weights.sum(0))


def sparsemax(scores: Tensor) -> Tensor:
    """The Euclidean projection onto the simplex, along the first axis."""
    scores = scores - scores.amax(0)
    # Each round drops at least one more level from the support, or has converged.
    threshold = (scores.sum(0) - 1) / len(scores)
    for _ in range(len(scores) - 1):
        support = torch.gt(scores, threshold, out=torch.empty_like(scores))
        threshold = ((scores * support).sum(0) - 1) / support.sum(0)
    return (scores - threshold).clamp_(min=0)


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
        project = {"sparsemax": sparsemax, "hardmax": hardmax}.get(kind, softmax)
        shares = project(scores * beta)
        mean = (shares * levels).sum(0)
        ctx.save_for_backward(scores, levels, shares, mean)
        ctx.beta, ctx.kind = beta, kind
        return mean

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        scores, levels, shares, mean = ctx.saved_tensors
        if ctx.kind == "softmax":  # I - uu', which unlike the Jacobian survives saturation
            slope = (levels - shares * mean) * ctx.beta
        elif ctx.kind == "exact-softmax":
            slope = shares * (levels - mean) * ctx.beta
        elif ctx.kind == "sparsemax":
            support = shares.sign()
            slope = support * (levels - (support * levels).sum(0) / support.sum(0)) * ctx.beta
        else:  # straight through between the two best levels, while their scores are close
            contest = shares - hardmax(scores - shares * torch.finfo(scores.dtype).max)
            close = (contest * scores).sum(0).le_(1)
            slope = contest * ((contest * levels).sum(0) * close / 2)
        return slope * gradient, None, None, None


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
            values = (hardmax(self.scores.detach()) * levels).sum(0)
        return Quantized(values, self.scale, self.levels)

    def _levels_like(self, weight: Tensor) -> Tensor:
        return self.levels.view(-1, *[1] * weight.dim())
