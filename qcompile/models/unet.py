"""A U-Net, which gives each pixel a score for each class."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from qcompile.errors import QCompileError
from qcompile.models.parts import Shape, conv, halve, named


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return named(
        conv1=conv(inputs, outputs),
        bn1=nn.BatchNorm2d(outputs),
        relu1=nn.ReLU(),
        conv2=conv(outputs, outputs),
        bn2=nn.BatchNorm2d(outputs),
        relu2=nn.ReLU(),
    )


class UNet(nn.Module):
    """It takes images of any size, since each level is resized to the one that it joins."""

    def __init__(
        self,
        shape: Shape = (3, 256, 256),
        classes: int = 2,
        width: int = 16,
        depth: int = 4,
        stride: int = 1,
    ) -> None:
        """`depth` counts the halvings. With a `stride`, a score covers that many pixels a side."""
        super().__init__()
        if len(shape) != 3 or min(width, depth, stride) < 1:
            raise QCompileError("a U-Net takes images, and a width, depth and stride of at least 1")
        widths = [width << level for level in range(depth + 1)]
        self.stem = _block(shape[0], width)
        self.stem.conv1 = conv(shape[0], width, max(3, stride | 1), stride)
        self.pool = halve()
        self.down = nn.ModuleList(_block(narrow, wide) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(
            _block(wide + narrow, narrow) for wide, narrow in pairwise(reversed(widths))
        )
        self.head = nn.Conv2d(width, classes, 1)
        self.graph_metadata = {"task": "segmentation"}

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x)
            x = block(self.pool(x))
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)
