"""RetinaNet, with BatchNorm throughout so that it can be quantized."""

import re
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from math import log

from torch import Tensor, nn
from torch.nn.functional import interpolate, relu

from qcompile.errors import QCompileError
from qcompile.models.parts import IMAGENET, Shape, conv, named
from qcompile.models.resnet import ResNet, resnet18, resnet34, resnet50
from qcompile.tasks.detection import Detector

FIRST_STRIDE = 8
SCALES, ASPECTS = (1, 2 ** (1 / 3), 2 ** (2 / 3)), (0.5, 1, 2)
PRIOR = 0.01  # every score's start, so that the background does not swamp the first steps


def _normalised(layer: nn.Conv2d) -> nn.Sequential:
    return named(conv=layer, bn=nn.BatchNorm2d(layer.out_channels))


class Pyramid(nn.Module):
    def __init__(self, channels: list[int], width: int, levels: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_normalised(conv(inputs, width, 1)) for inputs in channels)
        self.smooth = nn.ModuleList(_normalised(conv(width, width)) for _ in channels)
        self.coarser = nn.ModuleList(
            _normalised(conv(width, width, 3, 2)) for _ in range(levels - len(channels))
        )

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        merged = [lateral(x) for lateral, x in zip(self.lateral, stages, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + interpolate(merged[level + 1], merged[level].shape[2:])
        maps = [relu(smooth(relu(x))) for smooth, x in zip(self.smooth, merged, strict=True)]
        for coarser in self.coarser:
            maps.append(relu(coarser(maps[-1])))
        return maps


class Head(nn.Module):
    """A tower for each level, then one last layer for all. Each tower has its own BatchNorm."""

    def __init__(self, width: int, outputs: int, levels: int, depth: int, shared: bool) -> None:
        super().__init__()
        common = [conv(width, width) for _ in range(depth)]
        self.towers = nn.ModuleList(
            nn.ModuleList(_normalised(layer if shared else conv(width, width)) for layer in common)
            for _ in range(levels)
        )
        self.last = nn.Conv2d(width, outputs, 3, padding=1)
        nn.init.normal_(self.last.weight, std=0.01)

    def forward(self, x: Tensor, level: int) -> Tensor:
        for layer in self.towers[level].children():
            x = relu(layer(x))
        return self.last(x)


class RetinaNet(nn.Module):
    float_layers = ("backbone.conv1", "*.last")

    def __init__(
        self,
        backbone: Callable[..., ResNet],
        shape: Shape = (3, 512, 512),
        classes: int = 80,
        width: int = 256,
        backbone_width: int = 64,
        levels: int = 5,
        depth: int = 4,
        anchor: float = 4.0,
        shared: bool = False,
    ) -> None:
        """`anchor` is the smallest anchor's side, in strides."""
        super().__init__()
        if len(shape) != 3 or levels < 3:
            raise QCompileError("RetinaNet takes images, and has at least 3 levels")
        self.backbone = backbone((shape[0], *IMAGENET[1:]), width=backbone_width)
        widest = self.backbone.fc.in_features
        del self.backbone.fc
        self.pyramid = Pyramid([widest // 4, widest // 2, widest], width, levels)
        anchors = len(SCALES) * len(ASPECTS)
        self.scores = Head(width, anchors * classes, levels, depth, shared)
        self.boxes = Head(width, anchors * 4, levels, depth, shared)
        for head, bias in ((self.scores, log(PRIOR / (1 - PRIOR))), (self.boxes, 0.0)):
            nn.init.constant_(head.last.get_parameter("bias"), bias)

        strides = [FIRST_STRIDE << level for level in range(levels)]
        shapes = [
            (scale * aspect**0.5, scale / aspect**0.5) for scale in SCALES for aspect in ASPECTS
        ]
        sizes = [[[anchor * stride * side for side in s] for s in shapes] for stride in strides]
        self.graph_metadata = {"detector": asdict(Detector(classes, strides, sizes))}

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = self.pyramid(self.backbone.stages(x)[1:])
        return [
            head(x, level) for level, x in enumerate(maps) for head in (self.scores, self.boxes)
        ]

    def adapt_weights(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """A classifier's weights go to the backbone, and a shared tower's to every level."""
        if "conv1.weight" in given:
            return {f"backbone.{key}": value for key, value in given.items()}
        firsts = {key: re.sub(r"towers\.\d+", "towers.0", key) for key in self.state_dict()}
        return {key: given[first] for key, first in firsts.items() if first in given} | given


retinanet18 = partial(RetinaNet, resnet18)
retinanet34 = partial(RetinaNet, resnet34)
retinanet50 = partial(RetinaNet, resnet50)
