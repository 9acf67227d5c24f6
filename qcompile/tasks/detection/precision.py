"""Average precision, by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from qcompile.data.boxes import COUNTED, CROWD, DIFFICULT, KIND, LABEL
from qcompile.errors import QCompileError
from qcompile.ir import Array

_OUT_OF_RANGE = 1e12
"""COCO ignores an object with this area just as VOC ignores a difficult one."""


def average_precision(found: Sequence[Array], truth: Sequence[Array]) -> dict[str, float]:
    """AP and AP50, from the boxes found in each image and its true objects."""
    if not any((objects[:, KIND] == COUNTED).any() for objects in truth):
        raise QCompileError("the split has no objects to score against")
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _as_coco(
                list(map(_repeat_difficult, truth, found)),
                lambda kind: (
                    {"iscrowd": int(kind == CROWD)}
                    | ({"area": _OUT_OF_RANGE} if kind == DIFFICULT else {})
                ),
            ),
            _as_coco(found, lambda score: {"iscrowd": 0, "score": score}),
            "bbox",
        )
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e10]], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, -1]  # by overlap, recall and class
    present = precision[..., precision[0, 0] >= 0]
    return {"ap": float(present.mean()), "ap50": float(present[0].mean())}


def _repeat_difficult(objects: Array, boxes: Array) -> Array:
    """VOC ignores every box on a difficult object; COCO ignores one, so each box gets a copy."""
    low = np.maximum(objects[:, None, :2], boxes[:, :2])
    high = np.minimum(objects[:, None, 2:4], boxes[:, 2:4])
    touching = ((high > low).all(2) & (objects[:, None, LABEL] == boxes[:, LABEL])).sum(1)
    return np.repeat(objects, np.where(objects[:, KIND] == DIFFICULT, touching, 1), axis=0)


def _as_coco(images: Sequence[Array], describe: Any) -> Any:
    """A COCO data set of boxes. `describe` turns a row's kind or score into annotation keys."""
    rows = [(image, row) for image, boxes in enumerate(images) for row in boxes.tolist()]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in {int(row[LABEL]) for _, row in rows}],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": int(label),
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                **describe(last),
            }
            for number, (image, (left, top, right, bottom, label, last)) in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco
