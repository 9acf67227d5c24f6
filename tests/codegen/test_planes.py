import numpy as np
import pytest

from qcompile import ir
from qcompile.ir import Codebook, ops
from support import ALL_TARGETS, built

INPUT_LEVELS = [(0, 1), (-1, 0, 1), (0, 1, 5), (-3, -1, 1, 3), (0, 2, 3, 7), (-2, -1, 0, 1, 2)]
WEIGHT_LEVELS = [(-1, 1), (-2, 0, 3), (0, 1, 2, 3)]


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_popcounts_are_exact_for_every_kind_of_levels(target):
    """The cost model would send many of these to another kernel, so they are packed by hand."""
    random, x, outputs = np.random.default_rng(0), ops.Input((37, 3, 3))(), []
    window = ir.Window((2, 2), padding=((1, 0), (0, 1)))
    for number, levels in enumerate(INPUT_LEVELS):
        cuts = np.linspace(-0.7, 0.9, len(levels) - 1, dtype=np.float32)[None]
        packed = ops.Pack()(ops.Threshold(cuts, levels)(x))
        weights = np.array(WEIGHT_LEVELS[number % len(WEIGHT_LEVELS)])
        filters = Codebook.of(random.choice(weights, (9, 2, 2, 37)), weights)
        outputs.append(ops.Affine()(ops.BitConv(filters, window)(packed)))
    graph, sample = ir.Graph.of([x], outputs), random.standard_normal((2, 37, 3, 3), np.float32)
    build = built(graph, sample, target=target)
    assert set(build.kernels) == {"popcount"}
    np.testing.assert_array_equal(build.module(sample), graph(sample))
