import numpy as np
import pytest
from onnx_files import floats

from qcompile import ir
from qcompile.frontend.decompositions.movement import gather, swap_axes
from qcompile.frontend.decompositions.resampling import transposed_convolution
from qcompile.ir import ops
from qcompile.passes import run_passes
from qcompile.passes.lowering import HoistElementwise, MergeMoves
from support import assert_agree, op_names

SHAPE = (6, 4, 5)


def lowered(function):
    """The ops that are left, once it is checked that they compute the same."""
    x = ops.Input(SHAPE)()
    graph = ir.Graph.of([x], [function(x)])
    after = run_passes(graph, [MergeMoves(), HoistElementwise()])
    assert_agree(after(floats(2, *SHAPE)), graph(floats(2, *SHAPE)))
    return op_names(after)[1:]


def channel_shuffle(x):
    grouped = ops.Reshape((12, 5, 2))(x)
    swapped = gather(grouped, np.arange(120).reshape(2, 3, 4, 5).swapaxes(0, 1))
    return ops.Reshape((4, 5, 6))(swapped)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (channel_shuffle, ["take"]),
        (lambda x: ops.Clip()(swap_axes(swap_axes(x, 0, 2), 0, 2)), ["clip"]),
        (lambda x: swap_axes(ops.Take(np.arange(1, 4))(x), 1, 2), ["rearrange"]),
        (lambda x: ops.Reshape((1, 1, 120))(swap_axes(x, 1, 2)), ["rearrange", "reshape"]),
        (lambda x: swap_axes(ops.Take(np.array([0, 1, 3]))(x), 1, 2), ["take", "rearrange"]),
    ],
)
def test_moves_merge_where_the_result_is_regular(function, left):
    assert lowered(function) == left


def test_what_follows_a_transposed_convolution_joins_it():
    def layer(x):
        y = transposed_convolution(x, floats(3, 2, 2, 6), ir.Window((2, 2), (2, 2)))
        return ops.Leaky(floats(3))(ops.Affine(floats(3), 1)(y))

    assert lowered(layer) == ["conv", "affine", "leaky", "rearrange"]


def test_a_scale_for_each_former_column_stays_behind():
    assert lowered(lambda x: ops.Affine(floats(5))(swap_axes(x, 1, 2))) == ["rearrange", "affine"]
    assert lowered(lambda x: ops.Affine(2)(swap_axes(x, 1, 2))) == ["affine", "rearrange"]
