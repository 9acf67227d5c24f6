"""Pieces that the built-in models share."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError

Shape = tuple[int, ...]
IMAGENET: Shape = (3, 224, 224)
CIFAR: Shape = (3, 32, 32)
MNIST: Shape = (1, 28, 28)
SMALL_SIDE = 64


def is_small(shape: Shape) -> bool:
    """Whether a stem should keep the image's resolution."""
    if len(shape) != 3:
        raise QCompileError(f"this model takes images, not samples of shape {shape}")
    return min(shape[1:]) <= SMALL_SIDE


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def stem_conv(inputs: int, outputs: int, small: bool) -> nn.Conv2d:
    """A residual network's first layer: 3x3 for small images, else 7x7 with a stride of 2."""
    return conv(inputs, outputs) if small else conv(inputs, outputs, 7, 2)


def has_other_stem(given: Tensor | None, stem: nn.Conv2d) -> bool:
    """True if starting weights are of `stem_conv`'s other kind."""
    return given is not None and {given.shape[2:], stem.weight.shape[2:]} == {(3, 3), (7, 7)}


def named(**modules: nn.Module | None) -> nn.Sequential:
    """A `Sequential` whose modules have these names. None is left out."""
    return nn.Sequential(OrderedDict((k, v) for k, v in modules.items() if v is not None))


def halve() -> nn.MaxPool2d:
    """Pooling that halves each side, rounding up."""
    return nn.MaxPool2d(2, ceil_mode=True)


@torch.no_grad()
def output_size(features: nn.Module, shape: Shape) -> int:
    """How many values `features` gives for one sample of `shape`."""
    try:
        return int(features.eval()(torch.zeros(1, *shape)).numel())
    except RuntimeError as error:
        raise QCompileError(f"this model cannot take samples of shape {shape}: {error}") from None
    finally:
        features.train()
