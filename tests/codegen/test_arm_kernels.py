"""The narrow sums of ARM's loops at their limits, and what the cost model picks there."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from qcompile import ir
from qcompile.api.verification import verify
from qcompile.codegen.emit.files import emit
from qcompile.codegen.microkernels import TileShape, estimate
from qcompile.codegen.microkernels.choice import applicable_kernels, fastest_choice
from qcompile.codegen.planning import Preferences
from qcompile.codegen.program import plan_program
from qcompile.codegen.schedules import default_schedule
from qcompile.codegen.schedules.tunings import Tuning
from qcompile.codegen.targets import find_target
from qcompile.ir import Window, ops
from support import require_target

PADDED = Window((3, 3), padding=((1, 1), (1, 1)))
STEM = Window((7, 7), (2, 2), ((3, 3), (3, 3)))


def layer(shape, outputs, window, inputs, levels, groups=1, is_packed=False, is_extreme=False):
    """With `is_extreme`, each filter holds the least or the greatest level alone."""
    size = (outputs, *window.size, shape[0] // groups)
    values = np.random.default_rng(0).choice(levels, size)
    if is_extreme:
        values[0::2], values[1::2] = levels[0], levels[-1]
    weights, codes = (
        ir.Codebook.of(values, np.array(levels)),
        ops.Round(*inputs)(ops.Input(shape)()),
    )
    if is_packed:
        return ops.BitConv(weights, window, groups)(ops.Pack()(codes))
    return ops.Conv(weights, window, groups)(ops.Decode()(codes))


@dataclass
class ByName:
    tile: TileShape

    def find(self, nodes, kernels):
        return Tuning(nodes[0].name, self.tile)


def test_narrow_sums_hold_the_largest_products():
    require_target(target := find_target("arm"))
    bytes_ = (0, 255), range(-127, 128)
    layers = [
        ("direct/smull-pairs", layer((40, 3, 3), 8, PADDED, *bytes_, is_extreme=True)),
        ("direct/smlal-bytes", layer((600, 3, 3), 8, PADDED, (0, 15), (-8, 0, 7), is_extreme=True)),
        ("depthwise-pairs/smull-pairs", layer((8, 3, 3), 8, PADDED, *bytes_, 8, is_extreme=True)),
    ]
    # Bytes of counts are widened after a whole window, after a row, and within one.
    for channels in (192, 640, 2200):
        bits = layer((channels, 3, 3), 8, PADDED, (0, 1), (-1, 1), is_packed=True, is_extreme=True)
        layers.append(("popcount-pairs", bits))
    outputs = [ops.Affine(1, 0.5)(replace(node, name=name)) for name, node in layers]
    graph = ir.Graph.of([node.input.input.input for _, node in layers], outputs)
    preferences = Preferences(ByName(TileShape(1, 3, 1)), default_schedule)
    emit(plan_program(graph, target, preferences), Path("build"), "model")
    ends = np.float32([-1000, 1000]).reshape(2, 1, 1, 1)
    assert verify("build", *(ends * np.ones(s, np.float32) for s in graph.input_shapes)).passed


@pytest.mark.parametrize(
    ("target", "pointwise", "depthwise"),
    [
        ("arm", "direct/smull-pairs", "depthwise-pairs/smull-pairs"),
        ("arm-dotprod", "direct/sdot-lanes", "depthwise-zipped/sdot"),
        ("arm-i8mm", "direct/usmmla", "depthwise-zipped/sdot"),
    ],
)
def test_int8_layers_get_the_widest_multiplication(target, pointwise, depthwise):
    def picked(window, groups):
        node = layer((64, 20, 20), 64, window, (0, 255), range(-127, 128), groups)
        return fastest_choice(applicable_kernels(node, find_target(target).isa)).kernel.name

    assert (picked(Window(), 1), picked(PADDED, 64)) == (pointwise, depthwise)


@pytest.mark.parametrize("name", ["arm", "arm-dotprod", "arm-i8mm"])
def test_an_int8_stem_is_estimated_faster_than_a_float_one(name):
    shape, target = (3, 96, 96), find_target(name)
    integers = layer(shape, 32, STEM, (0, 255), range(-127, 128))
    floats = ops.Conv(integers.op.values.astype(np.float32), STEM)(ops.Input(shape)())
    assert estimate(integers, target) < estimate(floats, target)
