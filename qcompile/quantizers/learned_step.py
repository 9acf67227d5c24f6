"""Evenly spaced levels whose step is learned (LSQ). It starts where the error is least."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qcompile.quantizers.base import Quantized, WeightQuantizer, per_filter
from qcompile.quantizers.ranges import (
    least_error_clip,
    least_error_steps,
    weight_levels,
)
from qcompile.quantizers.uniform import Grid, SurveyedActivations, rounded


class _Step(nn.Module):
    """A step that is held as the logarithm of its growth, so that it can never reach zero."""

    first: Tensor

    def __init__(self, first: Tensor) -> None:
        super().__init__()
        self.register_buffer("first", first)
        self.log_growth = nn.Parameter(torch.zeros_like(first))

    def forward(self, values: int, levels: int) -> Tensor:
        """Under plain gradient descent it moves as the paper's does, for so many values."""
        step = self.first * self.log_growth.exp()
        gain = (values * levels) ** -0.5 / step.detach().square().clamp(min=1e-8)
        return step.detach() + (step - step.detach()) * gain


def _keep_only_state_of_these_widths(
    module: Any, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Steps that were learned at other widths are no use, so the module then keeps its own."""
    stored = state.get(f"{prefix}widths")
    if stored is not None and stored.tolist() != module.widths.tolist():
        state.update(module.state_dict(prefix=prefix))


class LearnedStepWeights(WeightQuantizer):
    """A step for each filter.

    With `balanced`, it also has what a layer from `qcompile quantize` needs: a factor for each
    weight's input channel, which the activations' grid undoes, and a shift for each output.
    """

    balance: Tensor | None
    shift: Tensor | None

    def __init__(
        self, weight: Tensor, widths: tuple[int, int], groups: int, balanced: bool
    ) -> None:
        super().__init__()
        self.levels, self.groups = weight_levels(widths[0]), groups
        filters = weight.detach().flatten(1)[None]
        steps, _ = least_error_steps(filters, torch.ones_like(filters[:, :1]), self.levels, 32)
        self.step = _Step(steps[0])
        self.register_buffer("widths", torch.tensor(widths))
        self.register_buffer("balance", torch.ones(groups * weight.shape[1]) if balanced else None)
        self.register_buffer("shift", torch.zeros(len(weight)) if balanced else None)
        self.register_load_state_dict_pre_hook(_keep_only_state_of_these_widths)

    def forward(self, weight: Tensor) -> Quantized:
        if self.balance is not None:
            by_group = weight.reshape(self.groups, len(weight) // self.groups, weight.shape[1], -1)
            weight = (by_group * self.balance.view(self.groups, 1, -1, 1)).view(weight.shape)
        lo, hi = self.levels[0], self.levels[-1]
        step = per_filter(self.step(weight[0].numel(), hi), weight)
        # A weight keeps its gradient for as long as it rounds to the outermost level.
        values = rounded(functional.hardtanh(weight / step, lo - 0.499, hi + 0.499))
        return Quantized(values, step, self.levels)

    def output_shift(self) -> Tensor | None:
        return self.shift


class LearnedStepActivations(SurveyedActivations):
    """One step for the layer. Signed inputs get the place for zero that suits the first data.

    With `channels`, it also has a gain and an offset for each, as from `qcompile quantize`.
    """

    lo: Tensor
    gain: Tensor | None
    offset: Tensor | None

    def __init__(self, widths: tuple[int, int], channels: int | None) -> None:
        super().__init__()
        self.bits, self.step, self.values = widths[1], _Step(torch.ones(())), 1
        self.register_buffer("widths", torch.tensor(widths))
        self.register_buffer("lo", torch.zeros((), dtype=torch.long))
        self.register_buffer("gain", torch.ones(channels) if channels else None)
        self.register_buffer("offset", torch.zeros(channels) if channels else None)
        self.register_load_state_dict_pre_hook(_keep_only_state_of_these_widths)
        self.register_load_state_dict_post_hook(_forget_survey)

    def observe(self, x: Tensor) -> None:
        self.values = x[0].numel()
        if not self.seen or (self.calibrating and self.survey):
            clip = least_error_clip(self.surveyed(x), self.bits)
            self.step.first.fill_(clip.step)
            self.lo.fill_(clip.lo)
        if not self.calibrating:
            self.survey = None  # from here on, the step is learned

    def grid(self) -> Grid:
        top, lo = 2**self.bits - 1, int(self.lo)
        step = self.step(self.values, top)
        return Grid((1 if self.gain is None else self.gain) / step, self.offset, lo, lo + top, step)


def _forget_survey(module: Any, _: Any) -> None:
    module.survey = None
