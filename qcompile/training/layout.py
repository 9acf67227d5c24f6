"""The memory layout that images are given to a network in."""

from typing import Any

import torch
from torch import nn

from qcompile.frontend.torch.geometry import Geometry
from qcompile.frontend.torch.network import Network, is_standard
from qcompile.quantizers import QuantizedLayer

MOST_LANES = 16


def image_layout(net: Network) -> torch.memory_format:
    """Channels last, which is faster, wherever that is safe.

    The user's own code may call `view`, which fails on such tensors. And PyTorch 2.13 corrupts the
    heap when it trains a narrow strided 1x1 convolution on them.
    """
    is_safe = not net.runs_python and not any(map(_is_narrow_strided_pointwise, net.modules()))
    return torch.channels_last if is_safe else torch.contiguous_format


def _is_narrow_strided_pointwise(layer: Any) -> bool:
    is_plain_convolution = isinstance(layer, nn.Conv2d) and is_standard(layer)
    if not (is_plain_convolution or isinstance(layer, QuantizedLayer)):
        return False
    window = Geometry.of(layer).window
    return window.taps == 1 and window.stride != (1, 1) and layer.weight.shape[1] < MOST_LANES
