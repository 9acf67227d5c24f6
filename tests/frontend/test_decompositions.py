"""The decompositions that both front ends share, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from qcompile import ir
from qcompile.frontend.decompositions import functions, movement, reductions, resampling
from qcompile.ir import ops
from support import assert_agree, op_names

SHAPE = (12, 5, 6)
DIMS = {0: 2, 1: 3, 2: 1}  # PyTorch's, for the IR's axes


def graph_of(decomposition, shape=SHAPE):
    x = ops.Input(shape)()
    results = decomposition(x)
    return ir.Graph.of([x], results if isinstance(results, tuple) else [results])


def check(decomposition, expected, x=None):
    x = torch.randn(2, *SHAPE) * 3 if x is None else x
    graph = graph_of(decomposition, x.shape[1:])
    outputs = graph(x.numpy())
    assert_agree(outputs, expected(x), tolerance=1e-5)
    return graph


FUNCTIONS = {
    "gelu": (functions.gelu, functional.gelu),
    "tanh gelu": (lambda x: functions.gelu(x, True), torch.nn.GELU("tanh")),
    "elu": (lambda x: functions.elu(x, 0.5), torch.nn.ELU(0.5)),
    "celu": (lambda x: functions.celu(x, 2.0), torch.nn.CELU(2.0)),
    "selu": (functions.selu, functional.selu),
    "mish": (functions.mish, functional.mish),
    "softplus": (lambda x: functions.softplus(x, 2.0), torch.nn.Softplus(2.0)),
    "softsign": (functions.softsign, functional.softsign),
    "ceil": (functions.ceil, torch.ceil),
    "truncate": (functions.truncate, torch.trunc),
    "minimum": (lambda x: functions.minimum(x, functions.tanh(x)), lambda x: x.minimum(x.tanh())),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("magnitude", [3, 300])
def test_functions(name, magnitude):
    check(*FUNCTIONS[name], torch.randn(2, *SHAPE) * magnitude)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.7])
def test_powers(exponent):
    x = torch.tensor([[-2.5, -1, 0, 0.3, 1, 9]])
    actual = graph_of(lambda node: functions.power(node, exponent), (6,))(x.numpy())
    np.testing.assert_allclose(actual[..., 0, 0], x**exponent, rtol=1e-5)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)])
def test_reductions(axes):
    dims = [DIMS[axis] for axis in axes]

    def ours(x):
        kinds = reductions.total, reductions.smallest, reductions.norm, reductions.normalize
        softmaxes = (reductions.softmax(x, axes, log) for log in (False, True))
        return *(kind(x, axes) for kind in kinds), *softmaxes, reductions.standardize(x, axes, 0.1)

    def theirs(x):
        logs = x - x.logsumexp(dims, True)
        norm = x.square().sum(dims, True).sqrt()
        variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
        standard = (x - mean) / (variance + 0.1).sqrt()
        return x.sum(dims, True), x.amin(dims, True), norm, x / norm, logs.exp(), logs, standard

    check(ours, theirs)


@pytest.mark.parametrize("axis", DIMS)
@pytest.mark.parametrize("descending", [False, True])
def test_top_k_takes_the_first_of_equals(axis, descending):
    def theirs(x):
        ranked = x.sort(dim=DIMS[axis], descending=descending, stable=True)
        return [part.narrow(DIMS[axis], 0, 3).float() for part in ranked]

    x = torch.randint(-3, 3, (2, *SHAPE)).float()
    check(lambda node: reductions.top_k(node, axis, 3, descending), theirs, x)


@pytest.mark.parametrize("groups", [1, 3, 12])
def test_group_norm(groups):
    check(
        lambda x: reductions.group_norm(x, groups, 0.1),
        lambda x: functional.group_norm(x, groups, eps=0.1),
    )


def test_local_response_norm():
    check(
        lambda x: reductions.local_response_norm(x, (2, 1), 0.3, 0.75, 2.0),
        lambda x: functional.local_response_norm(x, 4, 0.3, 0.75, 2.0),
    )


@pytest.mark.parametrize(
    ("move", "expected"),
    [
        (lambda x: functional.pixel_shuffle(x, 2), ["rearrange"]),
        (lambda x: functional.pixel_unshuffle(x[:, :, :4], 2), ["rearrange"]),
        (lambda x: x.permute(0, 2, 3, 1), ["rearrange"]),
        (lambda x: x.flip(1).permute(0, 3, 1, 2).repeat(1, 1, 2, 1), ["rearrange"]),
        (lambda x: x[:, 2:9, ::2], ["resize", "take"]),
        (lambda x: x.reshape(-1, 6, 4, 15), ["reshape"]),
        (lambda x: x.flatten(1).roll(7, 1).view_as(x), ["reshape", "take", "reshape"]),
    ],
)
def test_only_irregular_moves_need_a_table(move, expected):
    numbers = move(torch.arange(np.prod(SHAPE)).view(1, *SHAPE))[0].numpy()
    assert op_names(check(lambda x: movement.gather(x, numbers), move))[1:] == expected


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resampling(mode):
    def matrix(inputs, outputs):
        identity = torch.eye(inputs)[None, None]
        return functional.interpolate(identity, (outputs, inputs), mode=mode)[0, 0].numpy()

    taps = resampling.taps_of(matrix(5, 11)), resampling.taps_of(matrix(6, 4))
    check(
        lambda x: resampling.resample(x, *taps),
        lambda x: functional.interpolate(x, (11, 4), mode=mode),
    )


@pytest.mark.parametrize("seed", range(40))
def test_transposed_convolution(seed):
    random = np.random.default_rng(seed)
    size, stride, dilation = (tuple(random.integers(1, n, 2).tolist()) for n in (5, 4, 3))
    padding, extra = random.integers(0, 3, 2).tolist(), tuple(random.integers(0, stride).tolist())
    groups = int(random.choice([1, 3]))
    weight = torch.randn(12, 2, *size).sign()
    filters = resampling.filters_of_transposed(weight.numpy(), groups)
    if seed % 2:
        filters = ir.Codebook.of(filters, np.tile([-1, 1], (len(filters), 1)))
    window = ir.Window(size, stride, tuple((n, n) for n in padding), dilation)
    check(
        lambda x: resampling.transposed_convolution(x, filters, window, groups, extra),
        lambda x: functional.conv_transpose2d(
            x, weight, None, stride, padding, extra, groups, dilation
        ),
    )
