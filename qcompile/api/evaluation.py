"""Scores a model, in whatever form, on a data set."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from qcompile.data import Data, Preprocess, Split, load_data
from qcompile.data.boxes import LABEL
from qcompile.data.preprocess import Statistic, with_statistics
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.tasks.detection import Detector
from qcompile.tasks.detection.precision import average_precision

Predict = Callable[[Array], Any]
VALUES_PER_BATCH = 200_000


def evaluate(
    predict: Predict,
    shape: tuple[int, ...],
    metadata: Mapping[str, Any],
    spec: str,
    mean: Statistic | None = None,
    std: Statistic | None = None,
) -> dict[str, float]:
    """Metrics on the test split, for a model that takes samples of `shape`."""
    stored = Preprocess.stored_in(metadata)
    centre = stored.centre if stored else 1.0
    data = load_data(spec, shape if len(shape) == 3 else None, centre)
    if shape not in (data.test.shape, (prod(data.test.shape),)):
        raise QCompileError(
            f"the model takes samples of shape {shape}; {spec} has {data.test.shape}"
        )
    if data.is_pixels:
        preprocess = Preprocess.required(with_statistics(metadata, mean, std))
    else:
        own = stored if stored and not stored.floats_are_ready else Preprocess()
        preprocess = own.with_statistics(mean, std)
    detector = Detector.stored_in(metadata)
    check_task(detector, data)
    return score(
        lambda x: predict(x.reshape(-1, *shape)),
        data.test,
        preprocess,
        detector,
        _renumbering(data, metadata.get("classes")),
    )


def check_task(detector: Detector | None, data: Data) -> None:
    if data.has_boxes and not detector:
        raise QCompileError("the data has boxes, which need a detector such as retinanet18")
    if detector and not data.has_boxes:
        raise QCompileError("the model is a detector, which needs Pascal VOC or COCO data")


def score(
    predict: Predict,
    split: Split,
    preprocess: Preprocess,
    detector: Detector | None = None,
    renumbering: Array | None = None,
) -> dict[str, float]:
    """The task's metrics, its headline first."""

    def renumbered(labels: Array) -> Array:
        return labels if renumbering is None else renumbering[labels.astype(int)]

    batches = split.batches(max(1, VALUES_PER_BATCH // prod(split.shape)))
    results = ((predict(preprocess(samples)), labels) for samples, labels in batches)
    if not detector:
        correct = sum((_best_class(x) == renumbered(labels)).sum() for x, labels in results)
        return {"top1": int(correct) / len(split)}
    found, truth = [], []
    for outputs, labels in results:
        for *sample, objects in zip(*outputs, labels, strict=True):
            found.append(detector.boxes(sample, (split.shape[2], split.shape[1])))
            truth.append(objects[objects[:, LABEL] >= 0])
            truth[-1][:, LABEL] = renumbered(truth[-1][:, LABEL])
    return average_precision(found, truth)


def _best_class(outputs: Any) -> Array:
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    return logits.reshape(len(logits), -1).argmax(1)


def _renumbering(data: Data, known: Sequence[str] | None) -> Array | None:
    """The model's number for each of the data's classes, which may be only some of its own."""
    if not known or _are_numbers(data.classes) != _are_numbers(known):
        return None
    if unknown := [name for name in data.classes if name not in known]:
        raise QCompileError(f"the model was not trained on the classes {', '.join(unknown[:10])}")
    return np.array([list(known).index(name) for name in data.classes])


def _are_numbers(names: Sequence[str]) -> bool:
    return all(map(str.isdigit, names))
