"""Channels of a binary layer that nudge each other's sums."""

import numpy as np
import torch
from torch import Tensor

from qcompile.ir import Codebook, Node, ops
from qcompile.quantizers.base import Accumulator, staircase

CALIBRATED_REACH = 2  # times the sums' root mean square


class Interactions(Accumulator):
    """Adds to each student's sum a step for the bin that each of its teachers' sums lies in."""

    edges: Tensor  # [teacher, student]: an odd number of bins, signed; 0 for no edge
    reach: Tensor  # the bins divide [-reach, reach]
    unit: Tensor  # the height of a step

    def __init__(self, channels: int, fan_in: int, unit_share: float) -> None:
        super().__init__()
        self.fan_in = fan_in
        self.register_buffer("edges", torch.zeros(channels, channels, dtype=torch.int8))
        self.register_buffer("reach", torch.tensor(fan_in))
        self.register_buffer("unit", torch.tensor(int(unit_share * fan_in) + 1))

    @property
    def is_calibrated(self) -> bool:
        return int(self.reach) != self.fan_in

    def calibrate(self, sums: Tensor, step: float) -> None:
        """Fit the bins to `sums[rows, channels]`, and make a step `step` of their deviation."""
        self.reach.fill_(max(1, round(CALIBRATED_REACH * float(sums.square().mean().sqrt()))))
        self.unit.fill_(max(1, round(step * float(sums.std(0, correction=0).mean()))))

    def cuts(self, bins: int) -> list[int]:
        """The least sum in each bin but the first. Bins are closed on the right."""
        reach = int(self.reach)
        return [reach * (2 * edge - bins) // bins + 1 for edge in range(1, bins)]

    def signs(self) -> dict[int, Tensor]:
        """For each number of bins in use, the signs of the edges that have it."""
        sizes = self.edges.abs()
        return {n: self.edges.sign() * (sizes == n) for n in sizes.unique().tolist() if n}

    def steps(self, sums: Tensor, bins: int) -> Tensor:
        """Each sum's bin, counted from the middle one."""
        return staircase(sums, sums.new_tensor(self.cuts(bins)), sums.new_tensor(_centred(bins)))

    def forward(self, sums: Tensor) -> Tensor:
        nudged = sums
        for bins, signs in self.signs().items():
            steps = self.steps(sums, bins).movedim(1, -1)
            nudged = nudged + (steps @ (signs.to(sums.dtype) * int(self.unit))).movedim(-1, 1)
        return nudged

    def freeze(self, sums: Node, path: str) -> Node:
        nudged, unit = sums, int(self.unit)
        for bins, signs in self.signs().items():
            steps = ops.Threshold(np.array([self.cuts(bins)], np.int32), _centred(bins))(sums)
            filters = signs.T.cpu().numpy().astype(np.int32)[:, None, None] * unit
            mix = ops.Conv(Codebook.of(filters, np.array([-unit, 0, unit])))
            nudged = ops.Add()(nudged, mix(ops.Decode()(steps), name=f"{path}.edges{bins}"))
        return nudged


def _centred(bins: int) -> tuple[int, ...]:
    return tuple(range(-(bins // 2), bins // 2 + 1))
