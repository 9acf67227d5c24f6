"""The kernels of the ops that are not convolutions, at sizes that leave vectors partly empty."""

from itertools import chain

import numpy as np
import pytest
from onnx_files import floats

import qcompile
from qcompile import ir
from qcompile.api.execution import open_build
from qcompile.codegen.kernels import elementwise_kernel, row_kernel, tensor_kernel, tiled_kernel
from qcompile.frontend.decompositions import functions, movement, reductions, resampling
from qcompile.ir import ops
from support import assert_agree, built, require_target

TARGETS = ["host", "arm"]


def graph_of(shape, outputs):
    x = ops.Input(shape)()
    return ir.Graph.of([x], list(outputs(x)))


def test_every_op_has_a_kernel_or_a_decomposition():
    def is_covered(kind):
        rows = row_kernel.keys() - {ops.Elementwise}
        registries = elementwise_kernel, rows, tiled_kernel, tensor_kernel
        has_kernel = issubclass(kind, tuple(chain(*registries, [ops.Input, ops.Convolution])))
        return has_kernel or kind.decompose is not ir.Op.decompose

    ours = [kind for kind in ir.Op.by_name.values() if kind.__module__.startswith("qcompile.")]
    assert [kind.name for kind in ours if not is_covered(kind)] == []


def test_functions_are_right_to_rounding_over_all_floats():
    magnitudes = np.r_[0, np.geomspace(1e-44, 3e38, 400), np.arange(0, 110, 0.25), 2**23 - 0.5]
    x = np.float32([np.r_[magnitudes, -magnitudes]])
    kinds = ops.Exp(), ops.Log(), ops.Sqrt(), ops.Erf(), ops.Nearest(), ops.Floor()

    def outputs(node):
        undefined = ops.Log()(node)
        yield from (op(node) for op in kinds)
        yield from (op(undefined) for op in kinds)
        yield from (ops.Maximum()(undefined, node), ops.Maximum()(node, undefined))
        yield from (ops.Select()(undefined, node, undefined), functions.reciprocal(node))

    graph = graph_of(x.shape[1:], outputs)
    for target in TARGETS:
        require_target(target)
        results = open_build(qcompile.build(graph, target, target))(x)
        for number, (actual, expected) in enumerate(zip(results, graph(x), strict=True)):
            tolerance = 1e-6 if number < len(kinds) else 2e-5  # exp magnifies the error of log
            np.testing.assert_allclose(actual, expected, tolerance, 1e-43)


def test_verify_accepts_what_is_undefined_in_the_interpreter_too():
    graph = graph_of((3, 2, 2), lambda x: [ops.Log()(x), functions.reciprocal(ops.Clip()(x))])
    logs, reciprocals = built(graph, floats(2, 3, 2, 2)).module(floats(2, 3, 2, 2))
    assert np.isnan(logs).any() and np.isinf(reciprocals).any()


MOVES = [
    lambda n: n.transpose(1, 2, 0),
    lambda n: n.transpose(2, 0, 1),
    lambda n: n.transpose(0, 2, 1)[::-1],
    lambda n: n.transpose(1, 2, 0).reshape(-1, 2),
    lambda n: n.reshape(2, -1, *n.shape[1:]).swapaxes(0, 1).reshape(n.shape),
    lambda n: (
        n.reshape(-1, 2, *n.shape[1:]).transpose(0, 2, 3, 1).reshape(len(n) // 2, n.shape[1], -1)
    ),
    lambda n: n[1:],
    lambda n: n[np.random.default_rng(0).integers(len(n), size=500)],
    lambda n: n.reshape(-1),
    lambda n: n.reshape(n.shape[::-1]),
]


@pytest.mark.parametrize(
    ("shape", "target"), [((2, 3, 19), "x86"), ((38, 7, 5), "host"), ((6, 5, 9), "arm")]
)
def test_moves_of_floats_and_of_codes(shape, target):
    numbers = np.arange(np.prod(shape)).reshape(shape)

    def outputs(x):
        codes = ops.Round(-3, 200)(x)
        yield from (movement.gather(x, move(numbers)) for move in MOVES)
        yield from (
            ops.Affine()(ops.Decode()(movement.gather(codes, m(numbers)))) for m in MOVES[::2]
        )
        rectified = ops.Clip()(x)
        yield from (ops.Concat(axis)(x, rectified, x) for axis in range(3))
        yield ops.Pad(((1, 2), (0, 3), (21, 2)), -7.0)(x)

    x = floats(2, *shape) * 50
    graph = graph_of(shape, outputs)
    for actual, expected in zip(built(graph, x, target=target).module(x), graph(x), strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize(("channels", "target"), [(1, "x86"), (3, "arm"), (37, "host")])
def test_reductions_and_resampling(channels, target):
    def outputs(x):
        yield from (ops.SumChannels()(x), ops.Softmax()(x), ops.Softmax(log=True)(x))
        for count in {1, min(channels, 19)}:
            yield from reductions.top_k(x, 2, count)
        yield resampling.resample(
            x, resampling.taps_of(floats(4, 2)), resampling.taps_of(floats(3, 5))
        )
        yield reductions.standardize(x, [1, 2], 1e-5)

    x = floats(2, channels, 2, 5).round(1)  # so that some are equal
    graph = graph_of(x.shape[1:], outputs)
    assert_agree(built(graph, x, target=target).module(x), graph(x), tolerance=1e-5)
