"""Common networks that qcompile has no built-in model for, written from their papers' tables.

Each takes a sample's shape and a factor for its widths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from qcompile.models import ViT

Shape = tuple[int, ...]
Activation = Callable[[], nn.Module]
IMAGENET_CLASSES = 1000


def scaled(channels: float, width: float) -> int:
    """The nearest multiple of eight."""
    return max(8, int(channels * width + 4) // 8 * 8)


def conv_bn(
    inputs: int,
    outputs: int,
    size: int = 1,
    stride: int = 1,
    activation: Activation = nn.ReLU,
    groups: int = 1,
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def global_pool() -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def mobilenet_v1(shape: Shape, width: float, classes: int = 2) -> nn.Module:
    """With two classes, it is the usual detector of people on microcontrollers."""
    channels = [scaled(n, width) for n in (32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)]
    layers = [conv_bn(shape[0], channels[0], 3, 2)]
    for number, (inputs, outputs) in enumerate(pairwise(channels)):
        stride = 2 if number and outputs > inputs else 1
        layers += [conv_bn(inputs, inputs, 3, stride, groups=inputs), conv_bn(inputs, outputs)]
    return nn.Sequential(*layers, global_pool(), nn.Linear(channels[-1], classes))


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = scaled(channels, 1 / 4)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, hidden, 1),
            nn.ReLU(),
            nn.Conv2d(hidden, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


@dataclass(frozen=True)
class Stage:
    """Inverted residual blocks, of which only the first has the stride."""

    expansion: float
    channels: int
    size: int = 3
    stride: int = 1
    blocks: int = 1
    activation: Activation = nn.ReLU6
    excites: bool = False


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, stage: Stage) -> None:
        super().__init__()
        wide = scaled(inputs, stage.expansion)
        expand = [conv_bn(inputs, wide, activation=stage.activation)] if wide != inputs else []
        self.body = nn.Sequential(
            *expand,
            conv_bn(wide, wide, stage.size, stride, stage.activation, groups=wide),
            SqueezeExcite(wide) if stage.excites else nn.Identity(),
            conv_bn(wide, outputs, activation=nn.Identity),
        )
        self.has_shortcut = (stride, inputs) == (1, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.has_shortcut else self.body(x)


def _mobile_features(
    shape: Shape, width: float, ends: tuple[int, int], stages: Sequence[Stage], act: Activation
) -> nn.Sequential:
    """`ends` are the channels of the convolutions before and after the stages."""
    channels = scaled(ends[0], width)
    layers: list[nn.Module] = [conv_bn(shape[0], channels, 3, 2, act)]
    for stage in stages:
        for stride in [stage.stride] + [1] * (stage.blocks - 1):
            outputs = scaled(stage.channels, width)
            layers.append(InvertedResidual(channels, outputs, stride, stage))
            channels = outputs
    return nn.Sequential(*layers, conv_bn(channels, ends[1], activation=act), global_pool())


def mobilenet_v2(shape: Shape, width: float) -> nn.Module:
    stages = [
        Stage(1, 16),
        Stage(6, 24, stride=2, blocks=2),
        Stage(6, 32, stride=2, blocks=3),
        Stage(6, 64, stride=2, blocks=4),
        Stage(6, 96, blocks=3),
        Stage(6, 160, stride=2, blocks=3),
        Stage(6, 320),
    ]
    features = _mobile_features(shape, width, (32, 1280), stages, nn.ReLU6)
    return nn.Sequential(features, nn.Linear(1280, IMAGENET_CLASSES))


def mobilenet_v3(shape: Shape, width: float) -> nn.Module:
    """The large one."""
    relu, swish = nn.ReLU, nn.Hardswish
    stages = [
        Stage(1, 16, activation=relu),
        Stage(4, 24, stride=2, activation=relu),
        Stage(3, 24, activation=relu),
        Stage(3, 40, size=5, stride=2, blocks=3, activation=relu, excites=True),
        Stage(6, 80, stride=2, activation=swish),
        Stage(2.5, 80, activation=swish),
        Stage(2.3, 80, blocks=2, activation=swish),
        Stage(6, 112, blocks=2, activation=swish, excites=True),
        Stage(6, 160, size=5, stride=2, blocks=3, activation=swish, excites=True),
    ]
    last = scaled(960, width)
    features = _mobile_features(shape, width, (16, last), stages, swish)
    return nn.Sequential(
        features, nn.Linear(last, 1280), swish(), nn.Linear(1280, IMAGENET_CLASSES)
    )


def efficientnet_lite(shape: Shape, width: float) -> nn.Module:
    """Lite0: EfficientNet-B0 with ReLU6, and without squeeze and excitation."""
    stages = [
        Stage(1, 16),
        Stage(6, 24, stride=2, blocks=2),
        Stage(6, 40, size=5, stride=2, blocks=2),
        Stage(6, 80, stride=2, blocks=3),
        Stage(6, 112, size=5, blocks=3),
        Stage(6, 192, size=5, stride=2, blocks=4),
        Stage(6, 320),
    ]
    features = _mobile_features(shape, width, (32, 1280), stages, nn.ReLU6)
    return nn.Sequential(features, nn.Linear(1280, IMAGENET_CLASSES))


def _bn_relu(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _bn_relu(inputs),
            conv_bn(inputs, 4 * growth),
            nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


def densenet(shape: Shape, width: float, depths: Sequence[int] = (6, 12, 24, 16)) -> nn.Module:
    """DenseNet-121, unless other depths are given."""
    growth = scaled(32, width)
    channels = 2 * growth
    layers: list[nn.Module] = [conv_bn(shape[0], channels, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for level, depth in enumerate(depths):
        if level:
            squeeze = nn.Conv2d(channels, channels // 2, 1, bias=False)
            layers += [_bn_relu(channels), squeeze, nn.AvgPool2d(2)]
            channels //= 2
        for _ in range(depth):
            layers.append(DenseLayer(channels, growth))
            channels += growth
    head = _bn_relu(channels), global_pool(), nn.Linear(channels, IMAGENET_CLASSES)
    return nn.Sequential(*layers, *head)


class UNet(nn.Module):
    """Four resolutions, with nearest upsampling."""

    def __init__(self, shape: Shape, width: float, classes: int = 8) -> None:
        super().__init__()
        widths = [scaled(16, width) << level for level in range(4)]
        self.down = nn.ModuleList(map(self._two_layers, [shape[0], *widths], widths))
        self.up = nn.ModuleList(self._two_layers(3 * w, w) for w in reversed(widths[:-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _two_layers(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(conv_bn(inputs, outputs, 3), conv_bn(outputs, outputs, 3))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(max_pool2d(x, 2) if level else x)
            skips.append(x)
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = block(torch.cat([skip, interpolate(x, scale_factor=2.0)], 1))
        return self.head(x)


def keyword_network(shape: Shape, width: float, words: int = 12) -> nn.Module:
    """A depthwise separable CNN over a spectrogram of (1, frames, features)."""
    channels = scaled(172, width)
    stem = nn.Conv2d(shape[0], channels, (10, 4), 2, (5, 1), bias=False)
    layers: list[nn.Module] = [stem, _bn_relu(channels)]
    for _ in range(4):
        layers += [conv_bn(channels, channels, 3, groups=channels), conv_bn(channels, channels)]
    return nn.Sequential(*layers, global_pool(), nn.Linear(channels, words))


def perceptron(shape: Shape, width: float, classes: int = 10) -> nn.Module:
    sizes = [shape[0], *[scaled(1024, width)] * 2]
    hidden = (
        nn.Sequential(nn.Linear(inputs, sizes[-1]), nn.BatchNorm1d(sizes[-1]), nn.ReLU())
        for inputs in sizes
    )
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], classes))


def deit(shape: Shape, width: float = 1) -> nn.Module:
    """DeiT-tiny."""
    return ViT(shape, IMAGENET_CLASSES, scaled(192, width), 12, heads=3, expansion=4, patch=16)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 7, padding=3, groups=channels),
            ChannelNorm(channels),
            nn.Conv2d(channels, 4 * channels, 1),
            nn.GELU(),
            nn.Conv2d(4 * channels, channels, 1),
        )
        self.scale = nn.Parameter(0.1 + 0.1 * torch.rand(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.body(x)


def convnext(shape: Shape, width: float = 1) -> nn.Module:
    """ConvNeXt-atto."""
    channels = scaled(40, width)
    layers = [nn.Conv2d(shape[0], channels, 4, 4), ChannelNorm(channels)]
    for stage, depth in enumerate((2, 2, 6, 2)):
        if stage:
            layers += ChannelNorm(channels), nn.Conv2d(channels, 2 * channels, 2, 2)
            channels *= 2
        layers += [ConvNeXtBlock(channels) for _ in range(depth)]
    head = (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.LayerNorm(channels),
        nn.Linear(channels, IMAGENET_CLASSES),
    )
    return nn.Sequential(*layers, *head)
