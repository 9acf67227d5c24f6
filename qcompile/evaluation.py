"""Scores a model, in whatever form, on a data set."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from qcompile.data import Data, Preprocess, Split, load_data
from qcompile.errors import QCompileError
from qcompile.ir import Array

Predict = Callable[[Array], Any]
VALUES_PER_BATCH = 200_000


def evaluate(
    predict: Predict, shape: tuple[int, ...], metadata: Mapping[str, Any], spec: str
) -> dict[str, float]:
    """Metrics on the test split, for a model that takes samples of `shape`."""
    preprocess = Preprocess.stored_in(metadata)
    data = load_data(spec, shape, preprocess.centre if "preprocess" in metadata else None)
    if data.test.shape != shape:
        raise QCompileError(
            f"the model takes samples of shape {shape}; {spec} has {data.test.shape}"
        )
    return score(predict, data.test, preprocess, _renumbering(data, metadata.get("classes")))


def score(
    predict: Predict, split: Split, preprocess: Preprocess, renumbering: Array | None = None
) -> dict[str, float]:
    correct = 0
    for samples, labels in split.batches(max(1, VALUES_PER_BATCH // prod(split.shape))):
        outputs = predict(preprocess(samples))
        logits = (outputs[0] if isinstance(outputs, tuple) else outputs).reshape(len(labels), -1)
        correct += int(
            (logits.argmax(1) == (labels if renumbering is None else renumbering[labels])).sum()
        )
    return {"top1": correct / len(split)}


def _renumbering(data: Data, known: Sequence[str] | None) -> Array | None:
    """The model's number for each of the data's classes, which may be only some of its own."""
    if not known or _are_numbers(data.classes) != _are_numbers(known):
        return None
    if unknown := [name for name in data.classes if name not in known]:
        raise QCompileError(f"the model was not trained on the classes {', '.join(unknown[:10])}")
    return np.array([list(known).index(name) for name in data.classes])


def _are_numbers(names: Sequence[str]) -> bool:
    return all(map(str.isdigit, names))
