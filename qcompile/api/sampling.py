"""Reads the samples that `qcompile quantize` works from. They need no labels."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from qcompile import ir
from qcompile.api.evaluation import LabelledData, data_for, predictor, score
from qcompile.data import Preprocess, Split, labels_whole_images, load_data
from qcompile.data.base import Subset
from qcompile.data.listing import list_images, role_of, subfolders
from qcompile.data.splitting import unseen_by
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.tasks import ModelInfo, task_of

log = logging.getLogger(__name__)

LEAST_SCORED, SCORED_VALUES = 1000, 150_000_000


@dataclass(frozen=True)
class SampleSource:
    samples: Iterator[Array]  # ready for the model, in a shuffled order that is always the same
    labelled: LabelledData | None = None  # if it has a test split that suits the model


def open_samples(spec: str, graph: ir.Graph) -> SampleSource:
    """`spec` is a `.npy` file of ready inputs, a folder of photos, or any data set."""
    model, path = ModelInfo.of(graph), Path(spec).expanduser()
    shape, *others = model.input_shapes
    if others:
        raise QCompileError(
            f"the model has {len(others) + 1} inputs; give their batches to qcompile.quantize"
        )
    if path.suffix.lower() == ".npy":
        array = open_array(path)
        if array.shape[1:] != shape:
            raise QCompileError(f"{path} has shape {array.shape}; the model takes N of {shape}")
        return SampleSource(array[index] for index in _shuffled(len(array)))
    if photos := plain_photos(spec):
        task, preprocess = task_of(model), Preprocess.required(model.metadata)
        return SampleSource(task.read_photo(photos[n], preprocess) for n in _shuffled(len(photos)))
    try:
        labelled = data_for(model, spec)
    except QCompileError as error:
        stored = Preprocess.stored_in(model.metadata) or Preprocess()
        data = load_data(spec, shape if len(shape) == 3 else None, stored.centre)
        if prod(data.train.shape) != prod(shape) or not data.is_pixels:
            raise
        preprocess = Preprocess.required(model.metadata)
        log.info("the labels are not used: %s", error)
        return SampleSource(_ready(data.train, preprocess, shape))
    return SampleSource(_ready(labelled.data.train, labelled.preprocess, shape), labelled)


def open_array(path: Path) -> Array:
    """Mapped, so that only the samples which are used are read."""
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error


def plain_photos(spec: str) -> list[Path]:
    """The images in a folder that has no training split, boxes or masks; otherwise none."""
    folder = Path(spec).expanduser()
    if not folder.is_dir() or not labels_whole_images(spec):
        return []
    has_training_split = any(role_of(child.name) == "train" for child in subfolders(folder))
    return [] if has_training_split else list_images(folder)


def scores_on_test_split(graph: ir.Graph, labelled: LabelledData) -> dict[str, float]:
    """Of a very large split, only evenly spaced samples are scored."""
    split = unseen_by(graph.metadata, labelled.data)
    most = max(LEAST_SCORED, SCORED_VALUES // prod(split.shape))
    if len(split) > most:
        log.info("scoring %d of the %d test samples", most, len(split))
        split = Subset(split, np.arange(most) * len(split) // most)
    with predictor(graph, len(split)) as predict:
        return score(predict, labelled.task, split, labelled.preprocess)


def _ready(split: Split, preprocess: Preprocess, shape: tuple[int, ...]) -> Iterator[Array]:
    for index in _shuffled(len(split)):
        yield preprocess(split.load(np.array([index]))[0]).reshape(shape)


def _shuffled(count: int) -> list[int]:
    return np.random.default_rng(0).permutation(count).tolist()
