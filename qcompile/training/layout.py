"""The memory layout that images are given to a network in."""

import torch
from torch import nn

from qcompile.frontend.torch.geometry import Geometry
from qcompile.quantizers import QuantizedLayer

MOST_LANES = 16


def image_layout(net: nn.Module) -> torch.memory_format:
    """Channels last, which is faster, unless the network has a narrow strided 1x1 convolution.

    PyTorch 2.13 corrupts the heap when it trains such a layer with channels last.
    """
    is_safe = not any(map(_is_narrow_strided_pointwise, net.modules()))
    return torch.channels_last if is_safe else torch.contiguous_format


def _is_narrow_strided_pointwise(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d | QuantizedLayer):
        return False
    window = (layer.geometry if isinstance(layer, QuantizedLayer) else Geometry.of(layer)).window
    return window.taps == 1 and window.stride != (1, 1) and layer.weight.shape[1] < MOST_LANES
