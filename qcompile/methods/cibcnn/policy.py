"""The recurrent encoder-decoder that proposes changes to each layer's graph."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qcompile.common.integers import ceil_div

BLOCK, HIDDEN, WIDTH = 16, 32, 8
PLANES = 7
"""The input's matrices: the edges, their influence K, three statistics of each pair of channels,
and two of those statistics times the sign of K."""


class Action(IntEnum):
    CREATE, DELETE, INFLUENCE, UNCHANGED, STOP = range(5)


class Proposal(NamedTuple):
    """Logits, with pairs of channels flattened."""

    actions: Tensor  # added to the miner's prior
    edges: Tensor  # of the probability P that an edge should exist
    influences: Tensor  # [pairs, choices of K]


class Policy(nn.Module):
    """Reads each layer's state in 16x16 blocks, and carries a summary from layer to layer."""

    def __init__(self, influences: int) -> None:
        super().__init__()
        small = (2 * WIDTH, BLOCK // 4, BLOCK // 4)
        size = small[0] * small[1] * small[2]
        self.encoder = nn.Sequential(
            *(nn.Conv2d(PLANES, WIDTH, 4, 2, 1), nn.ReLU(), nn.Conv2d(WIDTH, small[0], 4, 2, 1)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(size, HIDDEN), nn.Tanh()),
        )
        self.across_layers = nn.GRUCell(HIDDEN, HIDDEN)
        self.decoder = nn.Sequential(
            *(nn.Linear(2 * HIDDEN, size), nn.ReLU(), nn.Unflatten(1, small)),
            *(nn.ConvTranspose2d(small[0], WIDTH, 4, 2, 1), nn.ReLU()),
            nn.ConvTranspose2d(WIDTH, 1 + influences, 4, 2, 1),
        )
        # One pair's measurements would not survive the encoder's bottleneck.
        self.bypass = nn.Sequential(
            nn.Conv2d(PLANES, 2 * WIDTH, 1), nn.ReLU(), nn.Conv2d(2 * WIDTH, 1 + influences, 1)
        )
        self.actions = nn.Linear(HIDDEN, len(Action))

    def forward(self, states: Sequence[Tensor]) -> list[Proposal]:
        hidden, proposals = torch.zeros(1, HIDDEN), []
        for state in states:
            channels = state.shape[1]
            side = ceil_div(channels, BLOCK)
            padded = functional.pad(state, [0, side * BLOCK - channels] * 2)
            blocks = (
                padded.view(PLANES, side, BLOCK, side, BLOCK).permute(1, 3, 0, 2, 4).flatten(0, 1)
            )
            codes = self.encoder(blocks)
            hidden = self.across_layers(codes.mean(0, keepdim=True), hidden)
            decoded = self.decoder(torch.cat([codes, hidden.expand_as(codes)], 1)) + self.bypass(
                blocks
            )
            whole = decoded.view(side, side, -1, BLOCK, BLOCK).permute(0, 3, 1, 4, 2)
            pairs = whole.reshape(side * BLOCK, side * BLOCK, -1)[:channels, :channels].flatten(
                0, 1
            )
            # The offset starts P low, where its logarithm still differs between pairs.
            proposals.append(
                Proposal(
                    self.actions(hidden[0]),
                    pairs[:, 0] - 4,
                    pairs[:, 1:],
                )
            )
        return proposals
