"""Every registered microkernel on every instruction set, whether or not it would be picked."""

import os
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from qcompile import ir
from qcompile.api.verification import verify
from qcompile.codegen.emit.files import emit
from qcompile.codegen.microkernels import MICROKERNELS
from qcompile.codegen.microkernels.choice import applicable_kernels, choices_for
from qcompile.codegen.microkernels.instructions import INSTRUCTIONS
from qcompile.codegen.planning import Preferences
from qcompile.codegen.program import plan_program
from qcompile.codegen.schedules import default_schedule
from qcompile.codegen.schedules.tunings import Tuning
from qcompile.codegen.targets import INSTRUCTION_SETS, default_target
from qcompile.ir import Window, ops
from qcompile.ir.graph import ancestors
from qcompile.runtime import read_manifest
from support import require_target

SAME = ((1, 1), (1, 1))
# Height, width and channels; outputs; the window; groups.
SHAPES = [
    ((9, 11, 37), 21, Window((3, 3), padding=SAME), 1),
    ((13, 17, 3), 19, Window((7, 7), (2, 2), ((3, 3), (3, 2))), 1),
    ((10, 13, 65), 9, Window((3, 3), (2, 2), ((0, 1), (2, 0))), 1),
    ((6, 9, 1), 33, Window((2, 3), padding=((0, 0), (1, 1))), 1),
    ((1, 1, 150), 70, Window(), 1),
    ((5, 7, 44), 27, Window(), 1),
    ((3, 4, 64), 17, Window(), 1),
    ((2, 3, 43), 10, Window((3, 2), padding=((1, 0), (0, 0)), dilation=(1, 2)), 1),
    ((3, 5, 48), 20, Window((1, 2)), 1),
    ((7, 8, 24), 36, Window((2, 3), (1, 2), SAME, (2, 2)), 3),
    ((9, 10, 37), 37, Window((3, 3), padding=SAME), 37),
    ((11, 9, 20), 20, Window((5, 5), (2, 2), ((2, 2), (1, 2)), (1, 2)), 20),
]
# The inputs' range, or None for floats; the weights' levels, or None for floats; the zeros' share.
OPERANDS = [
    (None, None, 0),
    (None, (-1, 0, 1), 0.9),
    (None, (-3, 5), 0),
    ((0, 255), range(-127, 128), 0),
    ((-128, 127), range(-128, 128), 0.9),
    ((0, 15), range(-8, 8), 0),
    ((-4, 3), range(-4, 4), 0.9),
    ((0, 1), (-1, 1), 0),
    ((-1, 1), (-1, 0, 1), 0),
    ((0, 3), (-1, 1), 0),
    ((0, 255), (-1, 0, 1), 0),
    ("wide", (-3, 0, 2), 0.9),
]
CASES_PER_KERNEL = 3
SEED = int(os.environ.get("QCOMPILE_TEST_SEED", 0))  # others draw other shapes and tiles


@cache
def layers():
    """Each shape with each kind of operands, as lowered convolutions."""
    random, found = np.random.default_rng(0), []
    for ((height, width, channels), outputs, window, groups), (inputs, levels, zeros) in product(
        SHAPES, OPERANDS
    ):
        x, shape = (
            ops.Input((channels, height, width))(),
            (outputs, *window.size, channels // groups),
        )
        if levels is None:
            weights = random.standard_normal(shape, np.float32)
        else:
            values = random.choice(levels, shape) * (random.random(shape) >= zeros)
            weights = ir.Codebook.of(values, np.array(levels))
        if inputs == "wide":
            x = ops.Decode()(ops.Threshold(np.float32([[-1, 1]]), (-40_000, 3, 50_000))(x))
        elif inputs:  # a good share of the inputs lie at each end of their range
            lo, hi = inputs
            codes = ops.Round(lo, hi)(ops.Affine((hi - lo) / 2, (hi + lo) / 2)(x))
            x = ops.Decode()(codes)
            if hi - lo < 4:
                found.append(ops.BitConv(weights, window, groups)(ops.Pack()(codes)))
        found.append(ops.Conv(weights, window, groups)(x))
    return found


@cache
def kernels_by_name(isa_name):
    found = defaultdict(list)
    for layer in layers():
        for kernel in applicable_kernels(layer, INSTRUCTION_SETS[isa_name]):
            found[kernel.name].append(kernel)
    return found


@dataclass
class Forced:
    """Stands in for tunings: gives each layer the kernel that it is named after."""

    random: np.random.Generator

    def find(self, nodes, kernels):
        (kernel,) = (kernel for kernel in kernels if kernel.name == nodes[0].name)
        shapes = [choice.tile for choice in choices_for(kernel)]
        # Small tiles compile quickly, and leave the most ragged edges.
        shapes = [shape for shape in shapes if shape.pixels * shape.blocks <= 6]
        return Tuning(kernel.name, shapes[self.random.integers(len(shapes))])


def assert_all_verify(kernels, target, seed):
    """One build for them all, since linking takes longer than a small kernel."""
    convolutions = [replace(kernel.node, name=kernel.name) for kernel in kernels]
    outputs = [ops.Affine(0.5, 0.25)(node) for node in convolutions]
    inputs = [node for node in ancestors(outputs) if isinstance(node.op, ops.Input)]
    preferences = Preferences(Forced(np.random.default_rng(seed)), default_schedule)
    folder = Path(f"build{seed}")
    emit(plan_program(ir.Graph.of(inputs, outputs), target, preferences), folder, "model")
    ran = [layer["inner_loop"] for layer in read_manifest(folder)["layers"]]
    assert ran == [kernel.name for kernel in kernels]
    wrong = [check.label for check in verify(folder, samples=2).tensors if check.wrong]
    assert not wrong, [ir.load(folder).nodes[int(x[1:].split()[0])].input.name for x in wrong]


def spread(kernels, count, random):
    """Some of a kernel's layers: of different shapes where it takes several."""
    shuffled = [kernels[n] for n in random.permutation(len(kernels))]
    return list({kernel.node.input.type.shape: kernel for kernel in shuffled}.values())[:count]


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.sweep
def test_every_kernel_is_exact_on_awkward_shapes(name):
    target = default_target(INSTRUCTION_SETS[name])
    require_target(target)
    random = np.random.default_rng(zlib.crc32(name.encode()) + SEED)
    found = kernels_by_name(name).values()
    # Winograd's variants differ in little but their matrices, so they share their cases.
    counts = [1 if kernels[0].family == "winograd" else CASES_PER_KERNEL for kernels in found]
    chosen = [
        k for kernels, n in zip(found, counts, strict=True) for k in spread(kernels, n, random)
    ]
    assert_all_verify(chosen, target, SEED)


def test_the_shapes_reach_every_registered_kernel_and_instruction():
    kernels = [found[0] for name in INSTRUCTION_SETS for found in kernels_by_name(name).values()]
    assert {kernel.family for kernel in kernels} == set(MICROKERNELS)
    assert {kernel.name.partition("/")[2] for kernel in kernels} - {""} == set(INSTRUCTIONS)
