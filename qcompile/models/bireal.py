"""Bi-Real networks: a real shortcut round every convolution."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from qcompile.models.parts import IMAGENET, Shape, conv, is_small, named


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = conv(inputs, outputs, 3, stride=outputs // inputs)
        self.bn = nn.BatchNorm2d(outputs)
        self.shortcut: nn.Module = nn.Identity()
        if outputs != inputs:
            self.shortcut = named(
                pool=nn.AvgPool2d(2, ceil_mode=True),
                conv=conv(inputs, outputs, 1),
                bn=nn.BatchNorm2d(outputs),
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.bn(self.conv(x))


class BiRealNet(nn.Module):
    float_layers = ("stem", "*.shortcut.*", "fc")

    def __init__(
        self, depths: Sequence[int], shape: Shape = IMAGENET, classes: int = 1000, width: int = 64
    ) -> None:
        super().__init__()
        small = is_small(shape)
        self.stem = named(
            conv=conv(shape[0], width) if small else conv(shape[0], width, 7, 2),
            bn=nn.BatchNorm2d(width),
            pool=None if small else nn.MaxPool2d(3, 2, 1),
        )
        widths = [width << level for level, depth in enumerate(depths) for _ in range(depth)]
        self.units = nn.Sequential(*map(Unit, [width, *widths], widths))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.units(self.stem(x)).mean((2, 3)))


birealnet18 = partial(BiRealNet, (4, 4, 4, 4))
birealnet34 = partial(BiRealNet, (6, 8, 12, 6))
