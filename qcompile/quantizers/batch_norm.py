"""Measuring BatchNorm's statistics, which go stale whenever quantized weights change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qcompile.frontend.torch.freezer import eval_mode


def batch_norms(net: nn.Module) -> list[_BatchNorm]:
    return [module for module in net.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def buffers_kept(net: nn.Module) -> Iterator[None]:
    """Restore BatchNorm's running statistics on leaving the context."""
    statistics = nn.ModuleList(batch_norms(net))
    saved = [buffer.clone() for buffer in statistics.buffers()]
    yield
    for buffer, value in zip(statistics.buffers(), saved, strict=True):
        buffer.copy_(value)


@torch.no_grad()
def estimate_batch_norm(net: nn.Module, batches: Iterable[tuple[Tensor, Any]]) -> None:
    """Measure the statistics afresh, with everything else as it is in eval mode.

    A BatchNorm that the model keeps frozen in training stays as it is.
    """
    with eval_mode(net):
        momenta = {norm: norm.momentum for norm in batch_norms(net.train()) if norm.training}
        net.eval()
        for count, (inputs, _) in enumerate(batches, start=1):
            for norm in momenta:
                norm.training, norm.momentum = True, 1 / count
            net(inputs)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
