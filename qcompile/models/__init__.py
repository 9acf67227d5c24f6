"""Built-in models. Each takes a sample's `shape` and the number of `classes`."""

from collections.abc import Callable

from torch import nn

from qcompile.models.bireal import birealnet18, birealnet34
from qcompile.models.plain import alexnet, cnn, lenet5, lenet300, vgg16, vgg_small
from qcompile.models.resnet import RESNETS, resnet18, resnet20, resnet34, resnet50, resnet101
from qcompile.models.retinanet import retinanet18, retinanet34, retinanet50
from qcompile.models.unet import UNet
from qcompile.models.vit import ViT

MODELS: dict[str, Callable[..., nn.Module]] = {
    "cnn": cnn,
    "lenet300": lenet300,
    "lenet5": lenet5,
    "vgg-small": vgg_small,
    "vgg16": vgg16,
    "alexnet": alexnet,
    "birealnet18": birealnet18,
    "birealnet34": birealnet34,
    **RESNETS,
    "retinanet18": retinanet18,
    "retinanet34": retinanet34,
    "retinanet50": retinanet50,
    "unet": UNet,
    "vit": ViT,
}

__all__ = [
    "MODELS",
    "UNet",
    "ViT",
    "alexnet",
    "birealnet18",
    "birealnet34",
    "cnn",
    "lenet5",
    "lenet300",
    "resnet18",
    "resnet20",
    "resnet34",
    "resnet50",
    "resnet101",
    "retinanet18",
    "retinanet34",
    "retinanet50",
    "vgg16",
    "vgg_small",
]
