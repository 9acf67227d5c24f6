"""ResNets, with the module names that published weights use."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

from qcompile.models.parts import CIFAR, IMAGENET, Shape, conv, has_other_stem, is_small, stem_conv


class _Block(nn.Module):
    expansion: int

    def __init__(self, inputs: int, width: int, stride: int, shortcuts: bool) -> None:
        super().__init__()
        outputs = width * self.expansion
        self.downsample: nn.Module | None = nn.Identity() if shortcuts else None
        if shortcuts and (stride, inputs) != (1, outputs):
            self.downsample = nn.Sequential(
                conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
            )

    def residual(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        y = self.residual(x)
        return relu(y if self.downsample is None else y + self.downsample(x))


class BasicBlock(_Block):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, shortcuts: bool) -> None:
        super().__init__(inputs, width, stride, shortcuts)
        self.conv1, self.bn1 = conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width), nn.BatchNorm2d(width)

    def residual(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))


class Bottleneck(_Block):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, shortcuts: bool) -> None:
        super().__init__(inputs, width, stride, shortcuts)
        self.conv1, self.bn1 = conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, width * 4, 1), nn.BatchNorm2d(width * 4)

    def residual(self, x: Tensor) -> Tensor:
        x = relu(self.bn1(self.conv1(x)))
        return self.bn3(self.conv3(relu(self.bn2(self.conv2(x)))))


class ResNet(nn.Module):
    def __init__(
        self,
        block: type[_Block],
        depths: Sequence[int],
        shape: Shape = IMAGENET,
        classes: int = 1000,
        width: int = 64,
        shortcuts: bool = True,
        halve: bool = False,
    ) -> None:
        """With `halve`, the stem halves even a small image, which leaves a quarter of the work."""
        super().__init__()
        self.small, self.halve, self.depth = is_small(shape), halve, len(depths)
        self.conv1 = self._stem(shape[0], width)
        self.bn1 = nn.BatchNorm2d(width)
        channels = width
        for level, depth in enumerate(depths):
            blocks = []
            for index in range(depth):
                stride = 2 if level and not index else 1
                blocks.append(block(channels, width << level, stride, shortcuts))
                channels = (width << level) * block.expansion
            self.add_module(f"layer{level + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(channels, classes)

    def adapt_weights(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take the kind of stem that the weights were trained with, whatever the image's size."""
        if has_other_stem(given.get("conv1.weight"), self.conv1):
            self.small = not self.small
            self.conv1 = self._stem(self.conv1.in_channels, self.conv1.out_channels)
        return given

    def _stem(self, inputs: int, outputs: int) -> nn.Conv2d:
        if self.small and self.halve:
            return conv(inputs, outputs, stride=2)
        return stem_conv(inputs, outputs, self.small)

    def stages(self, x: Tensor) -> list[Tensor]:
        """The output of each resolution's last block."""
        x = relu(self.bn1(self.conv1(x)))
        maps = [x if self.small else max_pool2d(x, 3, 2, 1)]
        for level in range(self.depth):
            maps.append(self.get_submodule(f"layer{level + 1}")(maps[-1]))
        return maps[1:]

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.stages(x)[-1].mean((2, 3)))


def resnet20(
    shape: Shape = CIFAR,
    classes: int = 10,
    width: int = 16,
    shortcuts: bool = True,
    halve: bool = False,
) -> ResNet:
    return ResNet(BasicBlock, (3, 3, 3), shape, classes, width, shortcuts, halve)


resnet18 = partial(ResNet, BasicBlock, (2, 2, 2, 2))
resnet34 = partial(ResNet, BasicBlock, (3, 4, 6, 3))
resnet50 = partial(ResNet, Bottleneck, (3, 4, 6, 3))
resnet101 = partial(ResNet, Bottleneck, (3, 4, 23, 3))

_BY_DEPTH: dict[int, Callable[..., ResNet]] = {
    20: resnet20,
    18: resnet18,
    34: resnet34,
    50: resnet50,
    101: resnet101,
}
RESNETS: dict[str, Callable[..., nn.Module]] = {
    **{f"resnet{depth}": model for depth, model in _BY_DEPTH.items()},
    **{f"plain{depth}": partial(model, shortcuts=False) for depth, model in _BY_DEPTH.items()},
}
