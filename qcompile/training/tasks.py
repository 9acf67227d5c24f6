"""The loss that a model and its data call for."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from qcompile import ir
from qcompile.api.evaluation import check_task
from qcompile.data import Data
from qcompile.errors import QCompileError
from qcompile.tasks.detection import Detector
from qcompile.training.focal import DetectionLoss
from qcompile.training.recipe import Recipe


def choose_loss(graph: ir.Graph, data: Data, recipe: Recipe) -> Callable[[Any, Any], Tensor]:
    detector = Detector.stored_in(graph.metadata)
    check_task(detector, data)
    scores = detector.classes if detector else prod(graph.output_shapes[0])
    if scores < len(data.classes):
        raise QCompileError(
            f"the model gives {scores} scores, but the data has {len(data.classes)} classes"
        )
    if detector:
        return DetectionLoss(detector, graph.output_shapes)
    return partial(_cross_entropy, smoothing=recipe.label_smoothing)


def _cross_entropy(outputs: Any, labels: Tensor, smoothing: float) -> Tensor:
    logits = tree_leaves(outputs)[0].flatten(1)
    return functional.cross_entropy(logits, labels, label_smoothing=smoothing)
