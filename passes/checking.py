"""Runs the interpreter round each pass, to find the first that changes the result."""

import numpy as np

from qcompile import ir
from qcompile.ir import Array, Node, TensorType, ops
from qcompile.ir.interpreter import bind_inputs, evaluate

SAMPLES = 4
MOST_FLIPS = 1e-3
"""Reordered float sums may move this share of a tensor's codes to the next level."""


class ResultChecker:
    """Call it with the graph after each pass. It raises if the outputs have moved too far."""

    def __init__(self, first: ir.Graph) -> None:
        random = np.random.default_rng(0)
        self.inputs = [
            random.standard_normal((SAMPLES, *s), np.float32) for s in first.input_shapes
        ]
        self.codes: dict[TensorType, list[Array]] = {}
        self.expected = self._outputs(first)

    def __call__(self, graph: ir.Graph, tolerance: float) -> None:
        actual = self._outputs(graph)
        for number, (ours, theirs) in enumerate(zip(actual, self.expected, strict=True)):
            if not (error := np.abs(ours - theirs).max()) <= tolerance * np.abs(theirs).max():
                raise ir.IRError(f"it changes output {number} by up to {error:.3g}")
        self.expected = actual

    def _outputs(self, graph: ir.Graph) -> list[Array]:
        values, earlier, self.codes = bind_inputs(graph, self.inputs), self.codes, {}
        for node in graph.nodes:
            if node not in values:
                values[node] = evaluate(node, [values[x] for x in node.inputs], SAMPLES)
            if _quantizes_floats(node):
                # A flipped tie would spread, so codes that differ by no more stay as they were.
                alike = (
                    old for old in earlier.get(node.type, []) if _differ_by_ties(old, values[node])
                )
                values[node] = next(alike, values[node])
                self.codes.setdefault(node.type, []).append(values[node])
        return [values[node] for node in graph.outputs]


def _quantizes_floats(node: Node) -> bool:
    if not isinstance(node.op, ops.Threshold | ops.Round):
        return False
    return node.input.type.element == ir.F32 or isinstance(node.input.op, ops.Rescale)


def _differ_by_ties(a: Array, b: Array) -> bool:
    gaps = np.abs(a.astype(np.int16) - b)
    return bool(gaps.max() <= 1 and gaps.mean() <= MOST_FLIPS)
