"""Runs a graph in NumPy. This is the meaning that every pass and kernel must keep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qcompile.errors import QCompileError
from qcompile.ir.types import Array, to_channels_first, to_channels_last

if TYPE_CHECKING:
    from qcompile.ir.graph import Graph, Node


def interpret(graph: Graph, *inputs: Array) -> Any:
    """The output for a batch in PyTorch's axis order, or a tuple if the graph has several."""
    values = bind_inputs(graph, inputs)
    batch = len(values[graph.inputs[0]])
    readers = Counter(source for node in graph.nodes for source in node.inputs)
    readers.update(graph.outputs)
    for node in graph.nodes:
        if node not in values:
            values[node] = evaluate(node, [values[source] for source in node.inputs], batch)
        for source in node.inputs:
            readers[source] -= 1
            if not readers[source]:
                del values[source]
    outputs = tuple(
        to_channels_first(values[node], shape).copy()  # the caller's own, not a read-only view
        for node, shape in zip(graph.outputs, graph.output_shapes, strict=True)
    )
    return outputs[0] if len(outputs) == 1 else outputs


def evaluate(node: Node, inputs: Sequence[Array], batch: int) -> Array:
    """One node's value from its inputs' values."""
    value = node.op.evaluate(node, *inputs)
    return np.broadcast_to(value, (batch, *value.shape[1:]))


def bind_inputs(graph: Graph, inputs: Sequence[Array]) -> dict[Node, Array]:
    arrays = [np.asarray(array, np.float32) for array in inputs]
    batch = arrays[0].shape[:1] if arrays else ()
    if [array.shape for array in arrays] != [(*batch, *shape) for shape in graph.input_shapes]:
        expected = " and ".join(str(("N", *shape)).replace("'", "") for shape in graph.input_shapes)
        found = " and ".join(str(array.shape) for array in arrays)
        raise QCompileError(f"expected input of shape {expected}, got {found or 'none'}")
    for number, array in enumerate(arrays):
        if not np.isfinite(array).all():
            raise QCompileError(f"input {number} holds a value that is not finite")
    return dict(zip(graph.inputs, map(to_channels_last, arrays), strict=True))
