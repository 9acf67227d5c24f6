"""Checks a compiled module against the interpreter, kernel by kernel.

Each kernel is judged on the inputs that it really had. Otherwise one float within rounding of a
threshold would flip a bit, and the flip would spread through every later layer.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from qcompile import ir
from qcompile.api.execution import Runner
from qcompile.codegen.storage.layout import Layout
from qcompile.ir import F32, Array, Bits, Node, ops
from qcompile.ir.interpreter import bind_inputs, evaluate
from qcompile.ir.ops.codes import unpack_bits
from qcompile.ir.types import to_channels_first

TOLERANCE = 2e-5
"""For floats, relative to the largest value on the way to them within a kernel."""
SCORE_ROUNDING = 0.1  # as a share of that tolerance


@dataclass(frozen=True)
class TensorCheck:
    label: str
    type: str
    integer: bool
    size: int
    wrong: int
    near_ties: int  # integers that differ only because a float was within rounding of a cut
    largest_error: float


@dataclass(frozen=True)
class Verification:
    tensors: list[TensorCheck]
    largest_output_error: float  # end to end, where flipped ties may have spread
    same_top1: float

    @property
    def passed(self) -> bool:
        return not any(check.wrong for check in self.tensors)


@dataclass(frozen=True)
class _Expected:
    """A value, and what it would be if the floats before it had rounded lower or higher."""

    value: Array
    alternatives: tuple[Array, ...] = ()


def verify(folder: str | Path, *inputs: Array, samples: int = 4) -> Verification:
    """Without `inputs`, it uses `samples` seeded random ones."""
    runner, graph = Runner(folder), ir.load(folder)
    random = np.random.default_rng(0)
    inputs = inputs or tuple(
        random.standard_normal((samples, *s), np.float32) for s in graph.input_shapes
    )
    with tempfile.TemporaryDirectory() as scratch:
        outputs = runner(*inputs, trace=Path(scratch) / "trace")
        trace = np.fromfile(Path(scratch) / "trace", np.uint8).reshape(len(inputs[0]), -1)

    stored: dict[Node, list[Array]] = {}
    for write in (write for step in runner.manifest["steps"] for write in step["writes"]):
        node, layout = graph.nodes[write["node"]], Layout.from_json(write["layout"])
        stored.setdefault(node, []).append(layout.decode(trace[:, : layout.nbytes], node.type))
        trace = trace[:, layout.nbytes :]
    checks = list(_check_tensors(graph, inputs, stored))

    compiled, interpreted = (x if isinstance(x, tuple) else (x,) for x in (outputs, graph(*inputs)))
    for number, (node, output) in enumerate(zip(graph.outputs, compiled, strict=True)):
        expected = _Expected(to_channels_first(stored[node][0], output.shape[1:]))
        checks.append(_compare(f"output {number}", node, output, expected, tolerance=0))
    errors = [float(_errors(a, b).max()) for a, b in zip(compiled, interpreted, strict=True)]
    ours, theirs = (x[0].reshape(len(x[0]), -1).argmax(1) for x in (compiled, interpreted))
    return Verification(checks, max(errors), float((ours == theirs).mean()))


def _check_tensors(
    graph: ir.Graph, inputs: tuple[Array, ...], stored: dict[Node, list[Array]]
) -> Iterator[TensorCheck]:
    known = {node: _Expected(value) for node, value in bind_inputs(graph, inputs).items()}
    batch = len(inputs[0])
    for number, node in enumerate(graph.nodes):
        expected = known.get(node) or _predict(node, [known[x] for x in node.inputs], batch)
        known[node] = expected
        if node not in stored:
            continue
        packed = isinstance(node.type.element, Bits)
        if packed:
            levels = [unpack_bits(x, node.type) for x in (expected.value, *expected.alternatives)]
            expected = _Expected(levels[0], tuple(levels[1:]))
        label = " ".join(filter(None, [f"%{number}", node.op.name, node.name]))
        for actual in stored[node]:
            yield _compare(label, node, actual, expected, TOLERANCE)
        known[node] = _Expected(_repack(node, actual) if packed else actual)


def _predict(node: Node, sources: list[_Expected], batch: int) -> _Expected:
    value = evaluate(node, [source.value for source in sources], batch)
    alternatives = tuple(
        evaluate(node, [(s.alternatives or (s.value,) * 2)[side] for s in sources], batch)
        for side in range(2 * any(source.alternatives for source in sources))
    )
    if node.type.element == F32 and not node.op.is_exact:
        slack = np.float32(TOLERANCE * _magnitude(node, value, sources))
        low, high = (
            np.minimum.reduce([value, *alternatives]),
            np.maximum.reduce([value, *alternatives]),
        )
        alternatives = (low - slack, high + slack)
    return _Expected(value, alternatives)


def _magnitude(node: Node, value: Array, sources: list[_Expected]) -> float:
    """The size of what was summed, which may be far larger than the sum."""
    inputs = [source.value for source in sources]
    match op := node.op:
        case ops.Conv(weight=weight):
            levels = weight.levels if isinstance(weight, ir.Codebook) else weight
            terms = _largest_finite(inputs[0]) * _largest_finite(levels)
        case ops.Pooling() | ops.Resample() | ops.SumChannels() | ops.MatMul():
            terms = prod(map(_largest_finite, inputs))
        case ops.Standardize():
            terms = _largest_finite(inputs[0] / op.deviation(inputs[0]))
        case ops.Attention():  # an error in a score is a relative one in its share
            q, k, v = (_largest_finite(x[..., op.channels(n)]) for n, x in enumerate(inputs))
            terms = v * max(1, SCORE_ROUNDING * q * k * abs(op.scale))
        case _:
            terms = 1
    return float(max(_largest_finite(value), terms))


def _largest_finite(values: Array) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0))


def _errors(actual: Array, expected: Array) -> Array:
    """Zero where both are NaN or the same infinity, as a logarithm or a division may give."""
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        errors = np.abs(actual.astype(np.float64) - expected)
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))


def _compare(
    label: str, node: Node, actual: Array, expected: _Expected, tolerance: float
) -> TensorCheck:
    candidates = [expected.value, *expected.alternatives]
    integer = node.type.element != F32
    slack = 0 if integer else tolerance * _largest_finite(expected.value)
    low, high = np.fmin.reduce(candidates) - slack, np.fmax.reduce(candidates) + slack
    may_be_nan = np.isnan(candidates).any(axis=0)
    acceptable = ((low <= actual) & (actual <= high)) | (np.isnan(actual) & may_be_nan)
    errors = _errors(actual, expected.value)
    near_ties = int((acceptable & (errors > 0)).sum()) if integer else 0
    wrong = int((~acceptable).sum())
    return TensorCheck(
        label, str(node.type), integer, actual.size, wrong, near_ties, float(errors.max())
    )


def _repack(node: Node, levels: Array) -> Array:
    codes = np.searchsorted(node.type.levels[:-1], levels).astype(np.uint8)
    return node.op.evaluate(node, codes)
