"""Small models on which low-bit tools go wrong. Each must compute what it does in eval mode."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import qcompile
from support import ALL_TARGETS, Lambda, compiled, prepared


def sandwich(*middle, inputs=8, channels=8):
    return nn.Sequential(nn.Conv2d(inputs, channels, 3), *middle, nn.Conv2d(channels, 4, 1))


def revealing_signs(channels):
    """Binary weights whose outputs tell every input's sign."""
    return nn.Conv2d(channels, channels, 1, groups=channels, bias=False).apply(
        lambda layer: nn.init.ones_(layer.weight)
    )


def every_sum(fan_in):
    """Inputs whose dot products with all-ones weights are -fan_in, -fan_in + 2, ..., fan_in."""
    return (torch.ones(fan_in + 1, fan_in).tril(-1) * 2 - 1)[..., None, None]


def thresholded(fan_in, **norm):
    channels = len(next(iter(norm.values())))
    model = nn.Sequential(
        nn.Conv2d(fan_in, channels, 1, bias=False),
        nn.BatchNorm2d(channels),
        revealing_signs(channels),
    )
    nn.init.ones_(model[0].weight)
    for name, values in norm.items():
        getattr(model[1], name).data = torch.as_tensor(values, dtype=torch.float32)
    x = every_sum(fan_in)
    build = compiled(qcompile.prepare(model, x, "bnn", []).eval(), x)
    assert "threshold" in build.ops and "batchnorm" not in build.ops
    return build.module(x.numpy())[..., 0, 0]


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_padding_counts_as_zero(target):
    conv, x = nn.Conv2d(32, 1, 3, padding=1, bias=False), torch.ones(1, 32, 3, 3)
    nn.init.ones_(conv.weight)
    build = compiled(prepared(nn.Sequential(conv), x, "bnn"), x, target=target)
    assert build.kernels == ["popcount"]
    assert (build.module(x.numpy())[0, 0] / 32).tolist() == [[4, 6, 4], [6, 9, 6], [4, 6, 4]]


@pytest.mark.parametrize("method", ["float", "bwn", "xnor", "int8"])
def test_a_constant_before_a_padded_conv_stays_out_of_the_padding(method):
    model = Lambda(lambda m, x: m.conv(x + 3), conv=nn.Conv2d(4, 4, 3, padding=1))
    x = torch.randn(2, 4, 5, 5)
    compiled(prepared(model, x, method), x)


def test_both_zeros_are_positive_in_weights_and_activations():
    layer, x = nn.Linear(4, 1, bias=False), torch.tensor([[0.0, -0.0, 0.0, -0.0]])
    layer.weight.data = torch.tensor([[0.0, 0.0, -0.0, -0.0]])
    assert compiled(prepared(nn.Sequential(layer), x, "bnn"), x).module(x.numpy()).item() == 4


def test_small_negatives_from_an_int8_layer_stay_negative():
    model = nn.Sequential(revealing_signs(2), revealing_signs(2))
    model[0].bias = nn.Parameter(torch.full((2,), -1e-4))
    x = torch.tensor([[0.0, 100.0], [0.0, 100.0]])[..., None, None]
    build = compiled(prepared(model, x, ["bnn", "int8:layers=0"]), x)
    assert build.kernels == ["int8", "popcount"]
    assert build.module(x.numpy())[0].ravel().tolist() == [-1, 1]


def test_negative_and_zero_batch_norm_scales():
    signs = thresholded(4, weight=[1, -1, 0, 0, 0], bias=[0, 0, 1, -1, 0])
    assert signs.T.tolist() == [[-1, -1, 1, 1, 1], [1, 1, 1, -1, -1], [1] * 5, [-1] * 5, [1] * 5]


def test_a_sum_exactly_on_its_threshold_is_positive():
    sums = torch.arange(-64, 65, 2.0)
    scales = torch.randn(65) * 3
    signs = thresholded(64, running_mean=sums, weight=scales, running_var=torch.rand(65) * 50)
    assert (signs == np.where((sums[:, None] - sums) * scales >= 0, 1, -1)).all()


def test_thresholds_beyond_the_range_of_the_sum():
    signs = thresholded(4, running_mean=[1e12, -1e12, 5, -5])
    assert signs.T.tolist() == [[-1] * 5, [1] * 5, [-1] * 5, [1] * 5]


def test_batch_norm_without_affine_parameters():
    model = nn.Sequential(nn.Linear(40, 24), nn.BatchNorm1d(24, affine=False), nn.Linear(24, 3))
    x = torch.randn(16, 40)
    assert compiled(prepared(model, x), x).kernels == ["popcount", "popcount"]


@pytest.mark.parametrize("order", ["pn", "np", "npn"])
def test_max_pool_next_to_a_negative_scale(order):
    middle = [nn.MaxPool2d(2) if kind == "p" else nn.BatchNorm2d(8) for kind in order]
    x = torch.randn(4, 8, 8, 8)
    net = prepared(sandwich(*middle), x)
    assert all((m.weight < 0).any() for m in net.modules() if isinstance(m, nn.BatchNorm2d))
    compiled(net, x)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_channel_counts_that_leave_spare_bits(target):
    widths = [1, 37, 64, 65, 1, 3, 65, 37, 1]
    layers = [
        module
        for inputs, outputs in pairwise(widths)
        for module in (nn.Conv2d(inputs, outputs, 2, padding=1), nn.BatchNorm2d(outputs))
    ]
    x = torch.randn(3, 1, 2, 2)
    build = compiled(prepared(nn.Sequential(*layers), x), x, target=target)
    assert set(build.kernels) == {"popcount"}


@pytest.mark.parametrize("target", ["host", "x86", "arm"])
@pytest.mark.parametrize(
    ("method", "kernel"), [("xnor", "popcount"), ("int8", "int8"), ("twn", "float")]
)
def test_groups_depthwise_and_multipliers(method, kernel, target):
    shapes = [(64, 64, 2), (64, 74, 2), (74, 74, 74), (74, 148, 74), (148, 12, 4)]
    layers = [
        module
        for inputs, outputs, groups in shapes
        for module in (nn.Conv2d(inputs, outputs, 3, 1, 1, groups=groups), nn.BatchNorm2d(outputs))
    ]
    x = torch.randn(2, 64, 3, 4)
    assert set(compiled(prepared(nn.Sequential(*layers), x, method), x, target=target).kernels) == {
        kernel
    }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("size", "dilation"), [(3, 2), (4, 1), (2, 3)])
def test_same_padding_covers_the_dilated_window(size, dilation):
    model = nn.Sequential(nn.Conv2d(3, 5, size, padding="same", dilation=dilation))
    x = torch.randn(1, 3, 22, 22)
    build = compiled(prepared(model, x), x)
    assert build.kernels == ["popcount"]
    assert build.module.output_shapes == [(5, 22, 22)]


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("method", ["float", "xnor", "reactnet", "int8"])
def test_flatten_keeps_pytorchs_order(method, channels):
    model = nn.Sequential(nn.Conv2d(2, channels, 2), nn.Flatten(), nn.Linear(channels * 6, 5))
    x = torch.randn(4, 2, 3, 4)
    compiled(prepared(model, x, method), x)


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("fan_in", [40_000, 70_000])
def test_a_large_fan_in_does_not_overflow(fan_in, target):
    model = nn.Sequential(nn.Linear(fan_in, 40, bias=False))
    nn.init.ones_(model[0].weight)
    x = torch.stack([torch.ones(fan_in), -torch.ones(fan_in)])
    result = compiled(prepared(model, x, "bnn"), x, target=target).module(x.numpy())
    assert (result == [[fan_in], [-fan_in]]).all()


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_the_largest_bytes_do_not_saturate(target):
    model = nn.Sequential(nn.Linear(512, 16, bias=False))
    nn.init.ones_(model[0].weight)
    x = torch.ones(2, 512)
    build = compiled(prepared(model, x, "int8"), x, target=target)
    assert build.module(x.numpy()) == pytest.approx(np.full((2, 16), 512))


def test_a_sum_that_cannot_fit_32_bits_is_refused():
    model = nn.Sequential(nn.Linear(70_000, 1, bias=False))
    nn.init.ones_(model[0].weight)
    with pytest.raises(qcompile.QCompileError, match=r"does not fit 32 bits\n  in module '0'"):
        qcompile.prepare(model, torch.ones(1, 70_000), "int8", [])


@pytest.mark.parametrize("target", ["host", "x86", "arm"])
def test_dilated_dense_and_two_bit_layers_get_real_kernels(target):
    def forward(m, x):
        x = m.two_bit(m.norm(m.dilated(x)))
        return m.dense(functional.adaptive_avg_pool2d(x, 1).flatten(1))

    model = Lambda(
        forward,
        dilated=nn.Conv2d(64, 64, 3, dilation=2),
        norm=nn.BatchNorm2d(64),
        two_bit=nn.Conv2d(64, 64, 3),
        dense=nn.Linear(64, 10),
    )
    x = torch.randn(2, 64, 8, 8)
    net = prepared(model, x, ["xnor", "dorefa:w=1,a=2,layers=two_bit"])
    assert compiled(net, x, target=target).kernels == ["popcount"] * 3
