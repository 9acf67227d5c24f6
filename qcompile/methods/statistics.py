"""BatchNorm's running statistics, for methods that run extra forward passes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from qcompile.frontend.freezer import eval_mode
from qcompile.methods.base import Training


@contextmanager
def buffers_kept(net: nn.Module) -> Iterator[None]:
    """Forward passes in here leave BatchNorm's statistics as they were."""
    buffers = [b for m in net.modules() if isinstance(m, _BatchNorm) for b in m.buffers()]
    saved = [buffer.clone() for buffer in buffers]
    yield
    for buffer, value in zip(buffers, saved, strict=True):
        buffer.copy_(value)


@torch.no_grad()
def estimate_batch_norm(training: Training, batches: int) -> None:
    """Measure BatchNorm's statistics afresh, with everything else as it is in eval mode."""
    norms = {m: m.momentum for m in training.net.modules() if isinstance(m, _BatchNorm)}
    with eval_mode(training.net):
        for count, (inputs, _) in enumerate(training.sample(batches), start=1):
            for norm in norms:
                norm.training, norm.momentum = True, 1 / count
            training.net(inputs)
    for norm, momentum in norms.items():
        norm.momentum = momentum
