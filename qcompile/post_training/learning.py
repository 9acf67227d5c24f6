"""Learned rounding: gradient descent on the error at the end of a block of layers.

Fitting one layer treats all of its outputs alike. A block's error also knows which of them a ReLU
hides, and how the next layer's rounding responds.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from qcompile.ir import F32, Node
from qcompile.post_training.execution import Substitutes, convolve
from qcompile.post_training.frontier import Frontier
from qcompile.post_training.layers import FittedLayer
from qcompile.quantizers import straight_through
from qcompile.quantizers.ranges import NEGLIGIBLE
from qcompile.quantizers.uniform import rounded

ROUNDING_RATE, SCALE_RATE = 0.002, 0.001
"""The start is already good, and faster rates undo its balance of rounding errors."""
CHECKED_SHARE = 8  # one batch in so many judges the result instead of training it


class _Learner(nn.Module):
    """A fitted layer whose rounding, scales, shifts and clip can move."""

    def __init__(self, start: FittedLayer) -> None:
        super().__init__()
        self.start, self.lo, self.hi = start, start.levels[0], start.levels[-1]
        self.steps = nn.Parameter(start.steps.clamp(self.lo - 0.49, self.hi + 0.49))
        self.log_scale = nn.Parameter(torch.zeros_like(start.scale))
        self.log_gain = nn.Parameter(torch.zeros(()))
        self.shift = nn.Parameter(torch.zeros_like(start.shift))
        # Shifts move in units of a typical output, so that one learning rate suits every layer.
        typical_input = (start.grid.hi - start.grid.lo) / 16 if start.grid else 1
        self.shift_unit = start.scale.abs() * start.integers.flatten(1).norm(dim=1) * typical_input
        self.bias = start.shift + self._offset_sums(start.integers) * start.scale

    def forward(self, x: Tensor) -> Tensor:
        integers = straight_through(self.steps, self.steps.detach().round().clamp(self.lo, self.hi))
        now, conv = self._with(integers), self.start.layer.conv
        if grid := now.grid:
            x = rounded(torch.addcmul(grid.offset, x, grid.gain).clamp(grid.lo, grid.hi))
        weight = integers * now.scale.view(-1, 1, 1, 1)
        return convolve(x, weight, conv.window, conv.groups, now.shift)

    @torch.no_grad()
    def result(self) -> FittedLayer:
        return self._with(self.steps.round().clamp(self.lo, self.hi))

    def _with(self, integers: Tensor) -> FittedLayer:
        start, gain = self.start, self.log_gain.exp()
        grid = start.grid and replace(start.grid, gain=start.grid.gain * gain)
        scale = start.scale * self.log_scale.exp() / (gain if grid else 1)
        shift = self.bias + self.shift * self.shift_unit - self._offset_sums(integers) * scale
        return replace(start, grid=grid, steps=self.steps.detach(), scale=scale, shift=shift)

    def _offset_sums(self, integers: Tensor) -> Tensor | float:
        """What the grid's offset adds to each filter's sum, and the shift must take away."""
        layer, grid = self.start.layer, self.start.grid
        if grid is None or not grid.offset.any():
            return 0.0
        by_group = integers.reshape(layer.weight.shape)
        return (by_group * layer.by_input(grid.offset)).sum((2, 3)).flatten()


def learn_block(
    block: Mapping[Node, FittedLayer], start: Frontier, goal: Frontier, steps: int
) -> Mapping[Node, FittedLayer]:
    """The layers that take `start` nearest to `goal`: the given ones, unless learning beat them."""
    results = [n for n in goal.values if n not in start.values and n.type.element == F32]
    checked = max(1, start.batches // CHECKED_SHARE)
    if not (block and results and start.batches > checked):
        return block
    powers = {node: goal.values[node][0].square().mean() + NEGLIGIBLE for node in results}

    def error(index: int, layers: Substitutes) -> Tensor:
        got = start.run_batch(index, goal.position, layers)
        errors = [(got[n] - goal.values[n][index]).square().mean() / powers[n] for n in results]
        return torch.stack(errors).sum()

    learners = {node: _Learner(fitted) for node, fitted in block.items()}
    roundings = [learner.steps for learner in learners.values()]
    others = [p for x in learners.values() for p in (x.log_scale, x.log_gain, x.shift)]
    groups = [{"params": roundings, "lr": ROUNDING_RATE}, {"params": others, "lr": SCALE_RATE}]
    optimizer = torch.optim.Adam(groups, eps=1e-12)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    random = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for index in torch.randint(checked, start.batches, (steps,), generator=random).tolist():
            loss = error(index, learners)
            if not loss.requires_grad:  # the block ends in an op that passes no gradient
                return block
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    learned = {node: learner.result() for node, learner in learners.items()}
    before, after = (sum(float(error(n, x)) for n in range(checked)) for x in (block, learned))
    return learned if after < before else block
