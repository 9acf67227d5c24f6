"""What the speed benchmarks run: each network at two sizes, and the precisions of each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial

import architectures as nets
import torch
from architectures import Shape
from networks import settled
from torch import Tensor, nn

from qcompile import models

INT8_OUTER = "int8:layers=@outer"
METHODS: dict[str, list[str]] = {
    "float": ["float"],
    "int8": ["int8:layers=*"],
    "w4a4": ["int8:w=4,a=4", INT8_OUTER],
    "ternary-a8": ["twn", "int8", INT8_OUTER],
    "w2a2": ["dorefa:w=2,a=2", INT8_OUTER],
    "w1a2": ["dorefa:w=1,a=2", INT8_OUTER],
    "w1a1": ["xnor", INT8_OUTER],
    "bireal": ["bireal"],
    "bireal-int8": ["bireal", INT8_OUTER],
    "bnn": ["bnn:layers=*"],
    "pmf": ["pmf"],
}
WIDE = ("int8", "w4a4", "ternary-a8")
EVERY_WIDTH = (*WIDE, "w2a2", "w1a1")
INT8_PEERS = ("openvino-int8", "onnxruntime-int8")
EVERY_PEER = (*INT8_PEERS, "onnxruntime-float")
WITH_FLOAT = ("float", *WIDE)
ARM_PEERS = ("litert-int8", "onnxruntime-int8")
SAMPLES = 4  # for BatchNorm's statistics and the quantizers' ranges


@dataclass(frozen=True)
class Case:
    network: str
    factory: Callable[[Shape, float], nn.Module]
    shape: Shape
    width: float = 1
    precisions: Sequence[str] = EVERY_WIDTH
    peers: Sequence[str] = INT8_PEERS
    held_out: bool = False  # no kernel or cost may be fitted to it

    @property
    def name(self) -> str:
        size = "x".join(map(str, self.shape[-2:]))
        return f"{self.network}-{size}" + (f"-w{self.width}" if self.width != 1 else "")

    def inputs(self) -> Tensor:
        return torch.randn(SAMPLES, *self.shape, generator=torch.Generator().manual_seed(0))

    def model(self) -> nn.Module:
        """With random weights, bell-shaped like trained ones; the same at every call."""
        torch.manual_seed(0)
        model = self.factory(self.shape, self.width)
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)
        return settled(model, self.inputs())


def _resnet18(shape: Shape, width: float) -> nn.Module:
    return models.resnet18(shape, width=nets.scaled(64, width))


def _resnet50(shape: Shape, width: float) -> nn.Module:
    return models.resnet50(shape, width=nets.scaled(64, width))


def _lenet300(shape: Shape, width: float) -> nn.Module:
    return models.lenet300(shape)


def _birealnet18(shape: Shape, width: float) -> nn.Module:
    model = models.birealnet18(shape, width=nets.scaled(64, width))
    for unit in model.units:  # or one sign that rounds the other way would flip all that follow
        nn.init.constant_(unit.bn.weight, 0.1)
    return model


def _held_out(network: str, factory: Callable[..., nn.Module], shape: Shape, width: float) -> Case:
    return Case(network, factory, shape, width, WIDE, held_out=True)


IMAGE = (3, 224, 224)
_ALL = (
    Case(
        "resnet18",
        _resnet18,
        IMAGE,
        precisions=("float", *EVERY_WIDTH, "w1a2"),
        peers=EVERY_PEER,
    ),
    Case("resnet50", _resnet50, IMAGE),
    Case("mobilenet2", nets.mobilenet_v2, IMAGE),
    Case("mobilenet3", nets.mobilenet_v3, IMAGE),
    Case("efficientnet", nets.efficientnet_lite, IMAGE),
    Case("densenet", nets.densenet, IMAGE),
    Case("deit", nets.deit, IMAGE, precisions=WITH_FLOAT, peers=EVERY_PEER),
    Case("convnext", nets.convnext, IMAGE, precisions=WITH_FLOAT, peers=EVERY_PEER),
    Case("unet", nets.UNet, (3, 128, 128)),
    Case("keyword", nets.keyword_network, (1, 49, 10)),
    Case("perceptron", nets.perceptron, (784,)),
    _held_out("resnet18", _resnet18, (3, 160, 192), 0.75),
    _held_out("resnet50", _resnet50, (3, 144, 144), 0.625),
    _held_out("mobilenet2", nets.mobilenet_v2, (3, 160, 160), 1.4),
    _held_out("mobilenet3", nets.mobilenet_v3, (3, 256, 192), 0.75),
    _held_out("efficientnet", nets.efficientnet_lite, (3, 260, 260), 1.1),
    _held_out("densenet", partial(nets.densenet, depths=(4, 8, 12, 8)), (3, 160, 160), 0.75),
    _held_out("deit", nets.deit, (3, 160, 192), 1.25),
    _held_out("convnext", nets.convnext, (3, 160, 192), 1.2),
    _held_out("unet", nets.UNet, (3, 96, 160), 1.5),
    _held_out("keyword", nets.keyword_network, (1, 98, 40), 0.375),
    _held_out("perceptron", nets.perceptron, (490,), 0.4),
    Case(
        "bireal18",
        _birealnet18,
        IMAGE,
        precisions=("bireal", "bireal-int8"),
        peers=("openvino-binary",),
    ),
    Case(
        "lenet300",
        _lenet300,
        (1, 28, 28),
        precisions=("float", "pmf", "bnn"),
        peers=("onnxruntime-float",),
    ),
)
CASES = {case.name: case for case in _ALL}


def matching(names: Iterable[str], patterns: Sequence[str] | None) -> list[str]:
    """The names that match a glob, or all if there is none."""
    return [name for name in names if any(fnmatch(name, p) for p in patterns or ["*"])]
