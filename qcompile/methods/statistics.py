"""Helpers for methods that measure the network with extra forward passes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qcompile.frontend.torch.freezer import eval_mode
from qcompile.methods.base import Training


def batch_norms(net: nn.Module) -> list[_BatchNorm]:
    return [module for module in net.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def buffers_kept(net: nn.Module) -> Iterator[None]:
    """Restore BatchNorm's running statistics on leaving the context."""
    buffers = [buffer for norm in batch_norms(net) for buffer in norm.buffers()]
    saved = [buffer.clone() for buffer in buffers]
    yield
    for buffer, value in zip(buffers, saved, strict=True):
        buffer.copy_(value)


@contextmanager
def on_batch_statistics(net: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, but BatchNorm uses each batch's statistics and keeps none."""
    with torch.no_grad(), eval_mode(net), buffers_kept(net):
        for norm in batch_norms(net):
            norm.training = True
        yield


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


def by_channel(x: Tensor) -> Tensor:
    """`x` as a matrix with a column for each channel, and a row for each sample's pixel."""
    return x.movedim(1, -1).reshape(-1, x.shape[1])


def standardised(x: Tensor) -> Tensor:
    """Each channel with mean 0 and deviation 1, or all zero if it is constant."""
    deviation, mean = torch.std_mean(x, [0, *range(2, x.dim())], correction=0, keepdim=True)
    return (x - mean) / (deviation + 1e-6)


@torch.no_grad()
def estimate_batch_norm(training: Training, batches: int) -> None:
    """Measure BatchNorm's statistics afresh, with everything else as it is in eval mode."""
    norms = {norm: norm.momentum for norm in batch_norms(training.net)}
    with eval_mode(training.net):
        for count, (inputs, _) in enumerate(training.sample(batches), start=1):
            for norm in norms:
                norm.training, norm.momentum = True, 1 / count
            training.net(inputs)
    for norm, momentum in norms.items():
        norm.momentum = momentum
