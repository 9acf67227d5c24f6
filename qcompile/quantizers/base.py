"""What every quantizer shares.

A quantizer returns integers and a scale, not their product. In eval mode a layer then sums
exactly the integers that the compiled module sums, and freezing reads them off the forward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qcompile.frontend.torch.value import to_array
from qcompile.ir import Array, Node, ops
from qcompile.ir.codebook import LARGEST_LEVEL
from qcompile.ir.cuts import float_cuts

TINY = 1e-12


class Quantized(NamedTuple):
    """A tensor that stands for `values * scale`."""

    values: Tensor  # in eval mode, each is one of `levels`
    # One number. Weights may have one per filter, shaped to broadcast, and a depthwise layer's
    # input one per channel.
    scale: Tensor | float
    levels: Tensor | Sequence[int]  # sorted integers; for weights, maybe a row per filter


class WeightQuantizer(nn.Module):
    """Maps a layer's float weights to a `Quantized`."""

    def forward(self, weight: Tensor) -> Quantized:
        raise NotImplementedError

    def output_shift(self) -> Tensor | None:
        """A number for each filter to add to the layer's bias, if it has any."""
        return None


class ActivationQuantizer(nn.Module):
    """Maps a layer's input to a `Quantized`, by a staircase that never steps down."""

    seen: Tensor
    signed = False
    """True if it keeps only the sign, which would always be +1 after a ReLU."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))
        self.calibrating = False

    def quantize(self, x: Tensor) -> Quantized:
        raise NotImplementedError

    def observe(self, x: Tensor) -> None:
        """Learn from a training or calibration batch; `seen` counts the earlier ones."""

    @property
    def needs_data(self) -> bool:
        """True if it overrides `observe`, and so must be trained or calibrated before freezing."""
        return type(self).observe is not ActivationQuantizer.observe

    def forward(self, x: Tensor) -> Quantized:
        if self.training or self.calibrating:
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                self.observe(x.detach())
                self.seen += 1
        return self.quantize(x)

    def freeze(self, x: Node) -> Node:
        """The codes of `x`. The cuts are found by probing `quantize`, so ties fall as they do."""
        levels = to_levels(self.probe(np.zeros((1, x.type.channels))).levels)

        def reached(values: Array) -> Array:
            return np.searchsorted(levels, to_array(self.probe(values).values), "right") - 1

        cuts = float_cuts(reached, (len(levels) - 1, x.type.channels)).T
        shared = (cuts == cuts[0]).all()
        return ops.Threshold(cuts[:1] if shared else cuts, tuple(levels.tolist()))(x)

    def probe(self, values: Array) -> Quantized:
        return self.quantize(torch.as_tensor(values, dtype=torch.float32, device=self.seen.device))


class Accumulator(nn.Module):
    """Changes a layer's integer sums before they are scaled."""

    def freeze(self, sums: Node, path: str) -> Node:
        """The same in the IR, for the layer at `path`."""
        raise NotImplementedError


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, soft: Tensor, hard: Tensor) -> Tensor:
        return hard.view_as(hard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(soft: Tensor, hard: Tensor) -> Tensor:
    """Exactly `hard`, with the gradient of `soft`."""
    return _StraightThrough.apply(soft, hard.detach())


def sign(x: Tensor) -> Tensor:
    """+1 or -1, with +1 for both zeros. It passes no gradient."""
    return x.detach().sign().add_(0.5).sign_()


def per_filter(values: Tensor, weight: Tensor) -> Tensor:
    """One value per filter, shaped to broadcast against `weight`."""
    return values.view(-1, *[1] * (weight.dim() - 1))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """One value per channel, shaped to broadcast against a batch."""
    return values.view(-1, *[1] * (x.dim() - 2))


def by_channel(x: Tensor) -> Tensor:
    """A batch as [samples and pixels, channels]."""
    return x.movedim(1, -1).reshape(-1, x.shape[1])


def staircase(x: Tensor, cuts: Tensor, levels: Tensor) -> Tensor:
    """The level after the last cut that `x` reaches. Both lists run along their first axis."""
    x = x.detach()
    result, reached = torch.zeros_like(x).add_(levels[0]), torch.empty_like(x)
    for cut, step in zip(cuts, levels.diff(dim=0), strict=True):
        result.addcmul_(torch.ge(x, cut, out=reached), step)
    return result


def integer_levels(levels: Sequence[float]) -> tuple[list[int], float]:
    """The smallest integers, and a scale, that give `levels` to within float rounding."""
    largest = max(map(abs, levels))
    scaled = np.outer(np.arange(1, LARGEST_LEVEL + 1), levels) / largest
    error = np.abs(scaled - scaled.round()).max(axis=1) / np.abs(scaled).max(axis=1)
    best = int(np.maximum(error, 1e-7).argmin())
    return scaled[best].round().astype(int).tolist(), largest / (best + 1)


def to_levels(levels: Tensor | Sequence[int]) -> Array:
    return torch.as_tensor(levels).cpu().numpy().astype(np.int32)
