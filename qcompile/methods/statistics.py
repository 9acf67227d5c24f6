"""Helpers for methods that measure the network with extra forward passes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.frontend.torch.freezer import eval_mode
from qcompile.methods.base import Training
from qcompile.quantizers.batch_norm import batch_norms, buffers_kept


@contextmanager
def on_batch_statistics(net: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, but BatchNorm uses each batch's statistics and keeps none."""
    with torch.no_grad(), eval_mode(net), buffers_kept(net):
        for norm in batch_norms(net):
            norm.training = True
        yield


def loss_on(training: Training, batch: tuple[Tensor, Any]) -> float:
    """The task's loss for the quantized network as it stands."""
    with on_batch_statistics(training.net):
        return float(training.task_loss(training.net(batch[0]), batch[1]))


@contextmanager
def watching(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, tuple[Tensor, Tensor]]]:
    """Yield a dictionary that records each module's latest input and output."""
    seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_hook(lambda m, x, y: seen.__setitem__(m, (x[0], y)))
            )
        yield seen


def standardised(x: Tensor) -> Tensor:
    """Each channel with mean 0 and deviation 1, or all zero if it is constant."""
    deviation, mean = torch.std_mean(x, [0, *range(2, x.dim())], correction=0, keepdim=True)
    return (x - mean) / (deviation + 1e-6)
