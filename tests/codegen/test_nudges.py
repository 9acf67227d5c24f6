import numpy as np
import pytest

from qcompile import ir
from qcompile.ir import Codebook, ops
from support import ALL_TARGETS, built

RANDOM = np.random.default_rng(0)


def nudged(shape, staircases, density=0.1, weight=3):
    """Sums of a binary layer, plus a sparse mix of each of their staircases."""
    channels, x = shape[0], ops.Input((8, *shape[1:]))()
    signs = ops.Decode()(ops.Threshold(np.zeros((1, 1), np.float32), (-1, 1))(x))
    filters = RANDOM.choice([-1, 1], (channels, 1, 1, 8))
    total = sums = ops.Conv(Codebook.of(filters, np.array([-1, 1])))(signs)
    for cuts, levels in staircases:
        mix = RANDOM.choice([-weight, weight], (channels, 1, 1, channels))
        mix *= RANDOM.random(mix.shape) < density
        stairs = ops.Decode()(ops.Threshold(np.array([cuts], np.int32), levels)(sums))
        total = ops.Add()(total, ops.Conv(Codebook.of(mix, np.array([-weight, 0, weight])))(stairs))
    return ir.Graph.of([x], [ops.Affine()(total)])


def exact_build(graph, target="host"):
    x = RANDOM.normal(size=(2, *graph.input_shapes[0])).astype(np.float32)
    build = built(graph, x, target=target)
    assert (build.module(x) == graph(x)).all()
    return build


TWO = [([-2, 3], (-1, 0, 1)), ([-99, -1, 2, 99], (-2, -1, 0, 1, 2))]


@pytest.mark.parametrize("shape", [(1, 3, 3), (3, 1, 1), (37, 2, 9), (16, 2, 139)])
def test_any_shape_is_exact(shape):
    assert exact_build(nudged(shape, TWO, density=0.3)).ops.count("nudge") == 1


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.sweep
def test_every_target_is_exact(target):
    assert exact_build(nudged((21, 9, 11), TWO), target).ops.count("nudge") == 1


def test_it_runs_inside_its_layers_step():
    steps = exact_build(nudged((32, 28, 28), TWO)).module.manifest["steps"]
    (step,) = (step["ops"] for step in steps if "nudge" in step["ops"])
    assert step[1:] == ["nudge", "affine"]


@pytest.mark.parametrize(
    "settings",
    [
        {"staircases": [([0, 2], (-1, 0, 5))]},
        {"staircases": [(list(range(-8, 8)), tuple(range(17)))], "weight": 127, "density": 1},
    ],
)
def test_uneven_stairs_and_sums_past_int16_stay_as_they_were(settings):
    assert "nudge" not in exact_build(nudged((20, 3, 3), **settings)).ops
