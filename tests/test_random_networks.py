"""Random networks, on which the prepared model, the interpreter and the build must agree."""

import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn

import qcompile
from qcompile.api.building import lower
from qcompile.codegen.targets import find_target
from support import ALL_TARGETS, Lambda, built, unsettle

EXAMPLES = int(os.environ.get("QCOMPILE_RANDOM_NETWORKS", "5"))  # for each target
METHODS = [
    *(
        "float",
        "bnn",
        "xnor",
        "bireal",
        "reactnet",
        "bwn",
        "twn",
        "ttq",
        "hwgq",
        "int8",
        "int8:w=4,a=3",
    ),
    *("dorefa:w=1,a=2", "dorefa:w=2,a=1", "dorefa:w=3,a=3", "dorefa:w=8,a=8", "dorefa:w=32,a=4"),
    *("lqnet", "lqnet:w=1,a=3", "lqnet:w=3,a=1", "qil", "qil:w=4,a=4", "admm:levels=4"),
]
AFTER = [
    nn.Identity,
    nn.ReLU,
    nn.Hardtanh,
    nn.Hardswish,
    nn.LeakyReLU,
    lambda: nn.MaxPool2d(2, ceil_mode=True),
    lambda: nn.MaxPool2d(3, 2, 1),
    lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
]


@st.composite
def networks(draw):
    """A model, its input's shape, and a method for each layer."""
    channels = draw(st.sampled_from([1, 3, 16, 37, 64]))
    shape = (channels, draw(st.integers(1, 11)), draw(st.integers(1, 11)))
    torch.manual_seed(draw(st.integers(0, 2**16)))
    blocks = []
    for _ in range(draw(st.integers(2, 5))):
        groups = draw(st.sampled_from([g for g in (1, 1, 1, 2, 3, channels) if channels % g == 0]))
        outputs = groups * draw(
            st.sampled_from([n for n in (1, 2, 5, 24, 33, 64) if n * groups < 150])
        )
        size = draw(st.tuples(st.integers(1, 3), st.integers(1, 3)))
        stride, dilation = draw(st.integers(1, 2)), draw(st.integers(1, 2))
        padding = tuple(dilation * (side - 1) for side in size)
        conv = nn.Conv2d(
            channels, outputs, size, stride, padding, dilation, groups, draw(st.booleans())
        )
        block = [conv, nn.BatchNorm2d(outputs), draw(st.sampled_from(AFTER))()]
        if draw(st.booleans()):
            branch = nn.Sequential(
                nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
            )
            block.append(Lambda(lambda m, x: x + m.branch(x), branch=branch))
        blocks.append(nn.Sequential(*block))
        channels = outputs
    model = nn.Sequential(
        *blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(channels * 4, 7)
    )
    paths = [path for path, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    methods = [draw(st.sampled_from(METHODS if not n else METHODS[:-1])) for n in range(len(paths))]
    specs = [
        f"{m}{',' if ':' in m else ':'}layers={path}"
        for m, path in zip(methods, paths, strict=True)
    ]
    return model, shape, specs


def samples_that_agree(a, b):
    return (np.abs(a - b).max(axis=1) <= 1e-3 * np.abs(b).max()).mean()


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.sweep
def test_model_interpreter_and_build_agree(target):
    @seed(ALL_TARGETS.index(target))
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(networks())
    def check(network):
        model, shape, methods = network
        x = torch.randn(8, *shape)
        net = unsettle(qcompile.prepare(model, x, methods), torch.randn(8, *shape))
        graph = qcompile.freeze(net)
        expected = net(x).detach().numpy()
        module = built(graph, x, target=target).module
        # A float within rounding of a threshold may flip a sample; a fault would spoil them all.
        for run in (graph, lower(graph, find_target(target)), module):
            assert samples_that_agree(run(x.numpy()), expected) >= 0.75

    check()
