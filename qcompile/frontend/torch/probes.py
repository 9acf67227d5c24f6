"""The inputs on which a model is traced and checked."""

from collections.abc import Sequence

import torch
from torch import Tensor


def noise(
    shapes: Sequence[tuple[int, ...]], magnitudes: Sequence[float], device: torch.device
) -> list[Tensor]:
    """A seeded random batch for each input, with one sample of each magnitude."""
    generator = torch.Generator().manual_seed(len(magnitudes))
    return [
        torch.stack([torch.randn(shape, generator=generator) * m for m in magnitudes]).to(device)
        for shape in shapes
    ]
