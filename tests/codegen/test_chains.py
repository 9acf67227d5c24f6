"""Random stacks of layers, on a target whose cache is so small that they run inside one another."""

import os
from dataclasses import replace

import numpy as np
import pytest

from qcompile import ir
from qcompile.codegen.targets import find_target
from qcompile.ir import Window, ops
from qcompile.runtime import load
from support import built

FIRST_SEED = int(os.environ.get("QCOMPILE_TEST_SEED", 0))
STACKS = 5


def random_window(random, most_padding):
    size, stride = (tuple(random.integers(1, most, 2).tolist()) for most in (5, 3))
    padding = tuple(tuple(random.integers(0, most_padding(n) + 1, 2).tolist()) for n in size)
    return Window(size, stride if random.random() < 0.3 else (1, 1), padding)


def random_layer(random, x):
    codes = ops.Round(-3, int(random.choice([12, 200])))(ops.Affine(4)(x))
    if random.random() < 0.2:
        codes = ops.MaxPool(random_window(random, lambda size: size // 2))(codes)
    channels, window = x.type.channels, random_window(random, lambda size: size + 2)
    groups = channels if random.random() < 0.4 else 1
    outputs = channels if groups > 1 else int(random.integers(5, 20))
    values = random.integers(-7, 8, (outputs, *window.size, channels // groups))
    conv = ops.Conv(ir.Codebook.of(values, np.arange(-7, 8)), window, groups)
    return ops.Affine(0.1 / np.sqrt(conv.fan_in), 0.3)(conv(ops.Decode()(codes)))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(["host", "x86"], FIRST_SEED)))
def test_chained_layers_give_the_interpreters_bytes(seed, name):
    random, target = np.random.default_rng(seed), find_target(name)
    core = replace(target.isa.core, second_cache_bytes=32 << 10)
    x, outputs = ops.Input((9, 61, 37))(), []
    for _ in range(STACKS):
        y = ops.Affine(shift=random.random())(x)
        for _ in range(4):
            y = random_layer(random, y)
        outputs.append(y)
    sample = random.standard_normal((2, 9, 61, 37), np.float32)
    small = replace(target, isa=replace(target.isa, core=core))
    build = built(ir.Graph.of([x], outputs), sample, target=small)
    steps = [layer["step"] for layer in build.module.manifest["layers"]]
    assert len(set(steps)) < len(steps)
    for ours, expected in zip(
        load(build.folder, 3)(sample), ir.load(build.folder)(sample), strict=True
    ):
        assert (ours == expected).all()
