"""RetinaNet's loss: focal loss on every anchor's scores, and L1 on the boxes of those matched."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qcompile.data.boxes import COUNTED, KIND, LABEL
from qcompile.tasks.detection.detector import Detector

ALPHA, GAMMA = 0.25, 2
POSITIVE_OVERLAP, NEGATIVE_OVERLAP = 0.5, 0.4
BACKGROUND, IGNORED = -1, -2


class DetectionLoss:
    """Called with a detector's outputs and a batch of objects."""

    def __init__(self, detector: Detector, output_shapes: Sequence[tuple[int, ...]]) -> None:
        self.classes = detector.classes
        self.anchors = torch.from_numpy(detector.anchors(output_shapes))  # centres and sizes

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        self.anchors = self.anchors.to(targets.device)
        logits, offsets = _by_anchor(outputs[::2], self.classes), _by_anchor(outputs[1::2], 4)
        labels, boxes = map(torch.stack, zip(*map(self.match, targets), strict=True))
        positive = labels >= 0

        truth = functional.one_hot(labels.clamp(min=-1) + 1, self.classes + 1)[..., 1:].float()
        entropy = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
        weight = (truth - logits.sigmoid()).abs() ** GAMMA * (
            truth * ALPHA + (1 - truth) * (1 - ALPHA)
        )
        focal = (entropy * weight)[labels != IGNORED].sum()

        anchors, wanted = self.anchors.expand_as(boxes)[positive], boxes[positive]
        shift = ((wanted[:, :2] + wanted[:, 2:]) / 2 - anchors[:, :2]) / anchors[:, 2:]
        growth = ((wanted[:, 2:] - wanted[:, :2]) / anchors[:, 2:]).log()
        regression = (offsets[positive] - torch.cat([shift, growth], 1)).abs().sum()
        return (focal + regression) / positive.sum().clamp(min=1)

    def match(self, objects: Tensor) -> tuple[Tensor, Tensor]:
        """Each anchor's class, or `BACKGROUND` or `IGNORED`, and its object's corners."""
        labels = torch.full_like(self.anchors[:, 0], BACKGROUND, dtype=torch.long)
        present = objects[objects[:, LABEL] >= 0]
        counted, uncounted = (
            present[(present[:, KIND] == COUNTED) == wanted] for wanted in (True, False)
        )
        anchor_areas = self.anchors[:, 2:].prod(1, keepdim=True)
        labels[(self._intersections(uncounted) / anchor_areas > POSITIVE_OVERLAP).any(1)] = IGNORED
        if not len(counted):
            return labels, torch.zeros_like(self.anchors)
        shared = self._intersections(counted)
        overlaps = shared / (anchor_areas + (counted[:, 2:4] - counted[:, :2]).prod(1) - shared)
        overlap, nearest = overlaps.max(1)
        # An object that suits no anchor well still gets its best ones.
        is_best = ((overlaps == overlaps.amax(0)) & (overlaps > 0)).any(1)
        positive = (overlap >= POSITIVE_OVERLAP) | is_best
        labels[overlap >= NEGATIVE_OVERLAP] = IGNORED
        labels[positive] = counted[nearest[positive], LABEL].long()
        return labels, counted[nearest, :4]

    def _intersections(self, objects: Tensor) -> Tensor:
        centres, halves = self.anchors[:, None, :2], self.anchors[:, None, 2:] / 2
        low, high = (
            (centres - halves).maximum(objects[:, :2]),
            (centres + halves).minimum(objects[:, 2:4]),
        )
        return (high - low).clamp(min=0).prod(2)


def _by_anchor(levels: Sequence[Tensor], values: int) -> Tensor:
    return torch.cat([x.permute(0, 2, 3, 1).reshape(len(x), -1, values) for x in levels], 1).float()
