"""What a detector's outputs mean. The C runtime's `qc_find_boxes` does the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import log
from typing import Any

import numpy as np

from qcompile.errors import QCompileError
from qcompile.ir import Array

MOST_CANDIDATES, MOST_BOXES = 1000, 100
MOST_GROWTH = 4.0  # the logarithm of a box's side over its anchor's


@dataclass(frozen=True)
class Detector:
    """Each pyramid level has two outputs: scores, then box offsets, both anchor after anchor."""

    classes: int
    strides: Sequence[int]
    sizes: Sequence[Sequence[Sequence[float]]]  # for each level, each anchor's width and height

    @classmethod
    def stored_in(cls, metadata: Mapping[str, Any]) -> "Detector | None":
        return cls(**metadata["detector"]) if "detector" in metadata else None

    def check(self, inputs: Sequence[tuple[int, ...]], outputs: Sequence[tuple[int, ...]]) -> None:
        """Refuse a model whose shapes are not those that this describes."""
        expected = [
            (len(sizes) * values, *shape[1:])
            for sizes, shape in zip(self.sizes, outputs[::2], strict=False)
            for values in (self.classes, 4)
        ]
        ranks = {len(shape) for shape in (*inputs, *outputs)}
        sides = {len(size) for sizes in self.sizes for size in sizes}
        levels = len(self.strides), len(self.sizes)
        if list(outputs) != expected or (ranks, sides, levels) != (
            {3},
            {2},
            (len(outputs) // 2,) * 2,
        ):
            raise QCompileError("the model's outputs are not the detector's that it describes")

    def anchors(self, output_shapes: Sequence[tuple[int, ...]]) -> Array:
        """Every anchor's centre and size, by level, row, column and anchor."""
        levels = []
        for stride, sizes, shape in zip(self.strides, self.sizes, output_shapes[::2], strict=True):
            y, x, anchor = np.indices((*shape[1:], len(sizes))).reshape(3, -1)
            levels.append(
                np.column_stack([(x + 0.5) * stride, (y + 0.5) * stride, np.array(sizes)[anchor]])
            )
        return np.concatenate(levels).astype(np.float32)

    def boxes(
        self,
        outputs: Sequence[Array],
        frame: tuple[float, float],
        least_score: float = 0.05,
        most_overlap: float = 0.5,
    ) -> Array:
        """One sample's boxes, best first: left, top, right, bottom, label and score.

        They are clipped to `frame`, a width and a height. Of two boxes of one class that overlap
        by more than `most_overlap`, the worse is dropped.
        """
        logits, offsets = (
            np.concatenate([x.transpose(1, 2, 0).reshape(-1, values) for x in levels])
            for levels, values in ((outputs[::2], self.classes), (outputs[1::2], 4))
        )
        found = np.flatnonzero(logits > log(least_score / (1 - least_score)))
        found = found[np.argsort(-logits.flat[found], kind="stable")[:MOST_CANDIDATES]]
        index, labels = np.divmod(found, self.classes)
        anchors, offsets = self.anchors([x.shape for x in outputs])[index], offsets[index]
        centres = anchors[:, :2] + offsets[:, :2] * anchors[:, 2:]
        halves = anchors[:, 2:] * np.exp(np.minimum(offsets[:, 2:], MOST_GROWTH)) / 2
        corners = np.hstack([centres - halves, centres + halves]).clip(0, np.tile(frame, 2))
        boxes = np.column_stack([corners, labels, 1 / (1 + np.exp(-logits.flat[found]))])
        return _suppress(boxes[(corners[:, 2:] > corners[:, :2]).all(1)], most_overlap)


def _suppress(boxes: Array, most_overlap: float) -> Array:
    kept: list[Array] = []
    while len(boxes) and len(kept) < MOST_BOXES:
        best, boxes = boxes[0], boxes[1:]
        kept.append(best)
        sides = np.minimum(boxes[:, 2:4], best[2:4]) - np.maximum(boxes[:, :2], best[:2])
        shared = sides.clip(0).prod(1)
        union = (boxes[:, 2:4] - boxes[:, :2]).prod(1) + (best[2:4] - best[:2]).prod() - shared
        boxes = boxes[(boxes[:, 4] != best[4]) | (shared <= most_overlap * union)]
    return np.array(kept).reshape(-1, 6)
