"""Bi-Real networks: a real shortcut round every convolution."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from torch import Tensor, nn

from qcompile.models.parts import IMAGENET, Shape, conv, has_other_stem, is_small, named, stem_conv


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


def _stem(inputs: int, outputs: int, small: bool) -> nn.Sequential:
    return named(
        conv=stem_conv(inputs, outputs, small),
        bn=nn.BatchNorm2d(outputs),
        pool=None if small else nn.MaxPool2d(3, 2, 1),
    )


class BiRealNet(nn.Module):
    float_layers = ("stem", "*.shortcut.*", "fc")

    def __init__(
        self, depths: Sequence[int], shape: Shape = IMAGENET, classes: int = 1000, width: int = 64
    ) -> None:
        super().__init__()
        self.stem = _stem(shape[0], width, is_small(shape))
        widths = [width << level for level, depth in enumerate(depths) for _ in range(depth)]
        self.units = nn.Sequential(*map(Unit, [width, *widths], widths))
        self.fc = nn.Linear(widths[-1], classes)

    def adapt_weights(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take the kind of stem that the weights were trained with, whatever the image's size."""
        first = cast(nn.Conv2d, self.stem.conv)
        if has_other_stem(given.get("stem.conv.weight"), first):
            self.stem = _stem(first.in_channels, first.out_channels, first.stride != (1, 1))
        return given

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.units(self.stem(x)).mean((2, 3)))


birealnet18 = partial(BiRealNet, (4, 4, 4, 4))
birealnet34 = partial(BiRealNet, (6, 8, 12, 6))
