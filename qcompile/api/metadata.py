"""What a model knows besides its arithmetic: its preprocessing and the names of its classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qcompile import ir
from qcompile.codegen.interface import Interface
from qcompile.data.preprocess import Preprocess, Statistic, with_statistics
from qcompile.errors import QCompileError
from qcompile.tasks import ModelInfo, task_of

MOST_IMAGE_CHANNELS = 4


def with_metadata(
    graph: ir.Graph,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    classes: Sequence[str] | None = None,
) -> ir.Graph:
    """The graph, with whichever of these are given in place of its own."""
    metadata = with_statistics(graph.metadata, mean, std)
    if classes is not None:
        if isinstance(classes, str):
            raise QCompileError(f"classes is a list of names, not the one text {classes!r}")
        metadata = {**metadata, "classes": [str(name) for name in classes]}
        count = task_of(replace(ModelInfo.of(graph), metadata=metadata)).class_count
        if len(metadata["classes"]) != count:
            raise QCompileError(
                f"the model has {count} classes, but {len(metadata['classes'])} were named"
            )
    return replace(graph, metadata=metadata)


def interface_of(graph: ir.Graph) -> Interface:
    """What the build's C API will know."""
    model = ModelInfo.of(graph)
    centre = (Preprocess.stored_in(graph.metadata) or Preprocess()).centre
    return task_of(model).c_interface(Interface(_pixel_values(graph), model.classes, centre=centre))


def _pixel_values(graph: ir.Graph) -> ir.Array | None:
    """The input that each byte of each channel stands for, if the model takes one image."""
    shape, *others = graph.input_shapes
    preprocess = Preprocess.stored_in(graph.metadata)
    if preprocess is None or others or len(shape) != 3 or shape[0] > MOST_IMAGE_CHANNELS:
        return None
    scaled = np.arange(256, dtype=np.float32) / np.float32(255)
    return preprocess(np.tile(scaled, (1, shape[0], 1)))[0]
