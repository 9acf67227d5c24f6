"""Scores a model, in whatever form, on a data set."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

from qcompile import ir, runtime
from qcompile.data import Data, Preprocess, Split, load_data
from qcompile.data.classes import in_models_order
from qcompile.data.preprocess import Statistic, with_statistics
from qcompile.data.splitting import unseen_by
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.tasks import ModelInfo, Task, task_for

log = logging.getLogger(__name__)

Predict = Callable[[Array], Any]
"""From a batch to the model's output, or a tuple of its outputs."""

VALUES_PER_BATCH = 200_000
VALUES_WORTH_A_BUILD = 1e9  # the interpreter computes about this many while a build is made


@dataclass(frozen=True)
class LabelledData:
    """A data set as one model needs it: at its size, and with its numbers for the classes."""

    data: Data
    task: Task
    preprocess: Preprocess


def data_for(
    model: ModelInfo,
    spec: str,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    ignore_label: int | None = None,
) -> LabelledData:
    """Load `spec`. The other arguments override what the model has stored."""
    shape, *others = model.input_shapes
    if others:
        raise QCompileError(f"the model has {len(others) + 1} inputs, but a data set gives one")
    if ignore_label is not None:
        model = replace(model, metadata={**model.metadata, "ignore_label": ignore_label})
    stored = Preprocess.stored_in(model.metadata) or Preprocess(floats_are_ready=True)
    data = load_data(
        spec,
        shape if len(shape) == 3 else None,
        stored.centre,
        white_level=stored.white_level,
        ignore_label=model.metadata.get("ignore_label"),
    )
    if shape not in (data.test.shape, (prod(data.test.shape),)):
        raise QCompileError(
            f"the model takes samples of shape {shape}; {spec} has {data.test.shape}"
        )
    task = task_for(model, data)
    if data.is_pixels:
        preprocess = Preprocess.required(with_statistics(model.metadata, mean, std))
    else:
        preprocess = Preprocess() if stored.floats_are_ready else stored
        preprocess = preprocess.with_statistics(mean, std)
    return LabelledData(in_models_order(data, model.classes, task.class_count), task, preprocess)


def evaluate(model: Any, labelled: LabelledData, threads: int = 1) -> dict[str, float]:
    """The metrics of a graph or a loaded build, on samples that it did not train on."""
    split = unseen_by(labelled.task.model.metadata, labelled.data)
    if not isinstance(model, ir.Graph):
        return score(model, labelled.task, split, labelled.preprocess)
    with predictor(model, len(split), threads) as predict:
        return score(predict, labelled.task, split, labelled.preprocess)


def score(predict: Predict, task: Task, split: Split, preprocess: Preprocess) -> dict[str, float]:
    """The task's metrics, its headline first."""
    return task.scores(tally(predict, task, split, preprocess))


def tally(predict: Predict, task: Task, split: Split, preprocess: Preprocess) -> list[Any]:
    """The task's tally of each batch of the split."""
    tallies = []
    for samples, labels in split.batches(batch_size_for(split.shape)):
        outputs = predict(preprocess(samples).reshape(-1, *task.model.input_shapes[0]))
        tallies.append(task.tally(as_tuple(outputs), labels))
    return tallies


def batch_size_for(shape: tuple[int, ...]) -> int:
    return max(1, VALUES_PER_BATCH // prod(shape))


def as_tuple(outputs: Any) -> tuple[Array, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


@contextmanager
def predictor(graph: ir.Graph, samples: int, threads: int = 1) -> Iterator[Predict]:
    """The quicker way to run `graph` on so many samples: the interpreter, or a temporary build."""
    values = sum(node.type.pixels * node.type.channels for node in graph.nodes)
    if samples * values < VALUES_WORTH_A_BUILD:
        yield graph
        return
    from qcompile.api.building import build  # TVM is slow to import

    with tempfile.TemporaryDirectory() as scratch:
        predict: Predict
        try:
            predict = runtime.load(build(graph, "host", Path(scratch) / "build"), threads)
        except QCompileError as error:
            log.warning("scoring in the interpreter, since the model does not build: %s", error)
            predict = graph
        yield predict
