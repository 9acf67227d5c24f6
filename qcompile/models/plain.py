"""Networks without shortcuts."""

from collections.abc import Sequence
from math import prod

from torch import nn

from qcompile.models.parts import (
    CIFAR,
    IMAGENET,
    MNIST,
    Shape,
    conv,
    halve,
    is_small,
    named,
    output_size,
)


def _stage(inputs: int, outputs: int, pool: bool, size: int = 3) -> nn.Sequential:
    # Pooling before BatchNorm keeps the signs that follow balanced.
    return named(
        conv=conv(inputs, outputs, size),
        pool=halve() if pool else None,
        bn=nn.BatchNorm2d(outputs),
        relu=nn.ReLU(),
    )


def _stages(inputs: int, plan: Sequence[tuple[int, bool]]) -> nn.Sequential:
    widths = [inputs, *(width for width, _ in plan)]
    return nn.Sequential(*(_stage(widths[i], *entry) for i, entry in enumerate(plan)))


def _hidden(inputs: int, outputs: int, affine: bool = True) -> nn.Sequential:
    return named(
        fc=nn.Linear(inputs, outputs), bn=nn.BatchNorm1d(outputs, affine=affine), relu=nn.ReLU()
    )


def cnn(shape: Shape = MNIST, classes: int = 10, width: int = 32) -> nn.Module:
    """A small network that halves the image, and widens, until four pixels a side are left."""
    side = max(shape[1:]) if is_small(shape) else min(shape[1:])
    halvings = max(2, ((side - 1) // 4).bit_length())
    stem = _stage(shape[0], width, pool=halvings > 2)
    plan = [(width * min(2 << level, 8), True) for level in range(max(2, halvings - 1))]
    features = _stages(width, plan)
    size = output_size(nn.Sequential(stem, features), shape)
    return named(stem=stem, features=features, flatten=nn.Flatten(), fc=nn.Linear(size, classes))


def lenet300(
    shape: Shape = MNIST, classes: int = 10, affine: bool = False, dropout: float = 0
) -> nn.Module:
    """With `affine`, BatchNorm learns a scale and a shift. `dropout` drops pixels in training."""
    return named(
        flatten=nn.Flatten(),
        dropout=nn.Dropout(dropout) if dropout else None,
        hidden1=_hidden(prod(shape), 300, affine),
        hidden2=_hidden(300, 100, affine),
        fc=nn.Linear(100, classes),
    )


def lenet5(shape: Shape = MNIST, classes: int = 10, affine: bool = False) -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Sequential:
        return named(
            conv=nn.Conv2d(inputs, outputs, 5),
            pool=nn.MaxPool2d(2),
            bn=nn.BatchNorm2d(outputs, affine=affine),
            relu=nn.ReLU(),
        )

    features = nn.Sequential(stage(shape[0], 20), stage(20, 50))
    hidden = _hidden(output_size(features, shape), 500, affine)
    return named(features=features, flatten=nn.Flatten(), hidden=hidden, fc=nn.Linear(500, classes))


def vgg_small(shape: Shape = CIFAR, classes: int = 10, width: int = 128) -> nn.Module:
    plan = [(width << level, pool) for level in range(3) for pool in (False, True)]
    features = _stages(shape[0], plan)
    fc = nn.Linear(output_size(features, shape), classes)
    return named(features=features, flatten=nn.Flatten(), fc=fc)


def vgg16(shape: Shape = IMAGENET, classes: int = 1000, width: int = 64) -> nn.Module:
    """With BatchNorm; its dense layers have 512 units for small images and 4096 otherwise."""
    levels = zip((1, 2, 4, 8, 8), (2, 2, 3, 3, 3), strict=True)
    plan = [(width * factor, i == depth - 1) for factor, depth in levels for i in range(depth)]
    return _with_dense_layers(_stages(shape[0], plan), shape, classes)


def alexnet(shape: Shape = IMAGENET, classes: int = 1000) -> nn.Module:
    """With BatchNorm, as quantization papers train it."""
    stem = _stage(shape[0], 96, pool=True)
    if not is_small(shape):
        stem.conv = nn.Conv2d(shape[0], 96, 11, 4, 2, bias=False)
    body = _stages(256, [(384, False), (384, False), (256, True)])
    features = nn.Sequential(stem, _stage(96, 256, pool=True, size=5), *body)
    if not is_small(shape):
        for stage in (features[0], features[1], features[-1]):
            stage.pool = nn.MaxPool2d(3, 2)
    return _with_dense_layers(features, shape, classes)


def _with_dense_layers(features: nn.Module, shape: Shape, classes: int) -> nn.Module:
    units = 512 if is_small(shape) else 4096
    hidden = nn.Sequential(_hidden(output_size(features, shape), units), _hidden(units, units))
    return named(
        features=features, flatten=nn.Flatten(), hidden=hidden, fc=nn.Linear(units, classes)
    )
