"""Rounds weights to integers so that the layer's output changes least."""

import numpy as np
import torch
from torch import Tensor

BLOCK = 96  # columns rounded between two large matrix products


def round_with_feedback(weight: Tensor, factor: Tensor, levels: range) -> Tensor:
    """Moves each weight so that, once rounded, it makes up for those rounded before it.

    With the inputs' covariance `factor @ factor.T`, the output's squared error is the square of
    `(weight - integers) @ factor`. As `factor` is lower triangular, entry j of that involves
    columns j and later alone. So, from the last column to the first, each can be chosen to cancel
    its entry. This is GPTQ's rounding, without its matrix inverse.

    `weight` is [groups, filters, fan-in], in steps. The result is not yet rounded or clipped.
    """
    lo, hi = levels[0], levels[-1]
    pull = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    columns = weight.mT.contiguous()
    moved, misses = columns.clone(), torch.zeros_like(columns)
    for stop in range(columns.shape[1], 0, -BLOCK):
        start = max(0, stop - BLOCK)
        moved[:, start:stop] += pull[:, stop:, start:stop].mT @ misses[:, stop:]
        # NumPy has less overhead for the many small operations.
        original, targets, missed = (x[:, start:stop].numpy() for x in (columns, moved, misses))
        near = pull[:, start:stop, start:stop].mT.contiguous().numpy()
        for j in reversed(range(stop - start)):
            targets[:, j] += np.einsum("gi,gif->gf", near[:, j, j + 1 :], missed[:, j + 1 :])
            missed[:, j] = original[:, j] - np.rint(targets[:, j].clip(lo, hi))
    return moved.mT
