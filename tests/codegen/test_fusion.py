from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile import ir
from qcompile.api.building import lower
from qcompile.api.execution import open_build
from qcompile.codegen.peaks import measure_peaks
from qcompile.codegen.program import plan_program
from qcompile.codegen.targets import find_target
from qcompile.data import Preprocess
from qcompile.ir import ops
from qcompile.runtime import ModuleError, load
from support import Lambda, assert_agree, built, compiled, frozen, prepared

POOLS = {
    "overlapping": nn.MaxPool2d(3, 2, 1),
    "ragged": nn.MaxPool2d(2, ceil_mode=True),
    "gapped": nn.AvgPool2d(2, 3),
    "tall": nn.AvgPool2d((5, 1), 1, (2, 0), count_include_pad=False),
}


@pytest.mark.parametrize(
    ("pool", "method", "target"),
    [
        *((pool, "float", "host") for pool in POOLS),
        ("overlapping", "int8", "arm"),
        ("ragged", "xnor", "x86"),
    ],
)
def test_a_large_result_is_pooled_as_it_is_made(pool, method, target):
    x = torch.randn(2, 3, 45, 38)
    model = nn.Sequential(
        nn.Conv2d(3, 70, 3, padding=1), nn.BatchNorm2d(70), POOLS[pool], nn.ReLU()
    )
    graph = frozen(prepared(model, x, method), x)
    build = built(graph, x, target=target)
    (layer,) = build.module.manifest["layers"]
    assert any("pool" in op for op in build.module.manifest["steps"][layer["step"]]["ops"])
    assert_agree(build.module(x.numpy()), graph(x.numpy()))
    if target == "host":
        assert (load(build.folder, threads=3)(x.numpy()) == build.module(x.numpy())).all()


def test_samples_that_share_weights_keep_their_own_results():
    x, target = torch.randn(19, 4, 5, 5), find_target("host")
    model = nn.Sequential(nn.Conv2d(4, 40, 3, padding=1), nn.Flatten(), nn.Linear(1000, 400))
    graph = frozen(prepared(model, x, "float"), x)
    assert plan_program(lower(graph, target), target).samples_at_once == 8
    for threads in (1, 3):
        module = load(qcompile.build(graph, out="build"), threads)
        one_by_one = np.concatenate([module(sample) for sample in x.numpy()[:, None]])
        assert (module(x.numpy()) == one_by_one).all()
    assert_agree(one_by_one, model(x))


@pytest.mark.parametrize(("channels", "method"), [(3, "int8"), (1, "float"), (4, "xnor")])
def test_pixels_give_the_same_bits_as_preprocessed_floats(channels, method):
    net = prepared(
        nn.Sequential(nn.Conv2d(channels, 9, 3, 2, 1)), torch.randn(4, channels, 7, 6), method
    )
    preprocess = Preprocess(tuple(np.linspace(0.3, 0.6, channels).tolist()), (0.25,))
    graph = replace(qcompile.freeze(net), metadata={"preprocess": vars(preprocess)})
    module = load(qcompile.build(graph, out="build"))
    images = np.random.default_rng(0).integers(0, 256, (3, 7, 6, channels), np.uint8)
    floats = preprocess(images.transpose(0, 3, 1, 2).astype(np.float32) / np.float32(255))
    assert (module.run_pixels(images) == module(floats)).all()
    with pytest.raises(ModuleError, match=rf"uint8 images of shape \(N, 7, 6, {channels}\)"):
        module.run_pixels(floats)
    with pytest.raises(ModuleError, match="run_pixels takes an image's bytes"):
        module(images)


def test_each_kind_of_arithmetic_has_a_peak():
    assert measure_peaks(find_target("host")).keys() == {"float", "int8", "popcount"}


@pytest.mark.parametrize(
    ("conv", "target"),
    [
        (lambda: nn.Conv2d(3, 40, 7, 2, 3), "host"),
        (lambda: nn.Conv2d(21, 33, 3, padding=(4, 1)), "host"),
        (lambda: nn.Conv2d(30, 64, (2, 5), (3, 1)), "x86"),
        (lambda: nn.Conv2d(3, 32, 11, 4, 2), "arm"),
        (lambda: nn.Conv2d(24, 17, (1, 4), (1, 2), (0, 2)), "armv7"),
    ],
)
def test_fewer_multiplications_give_the_same_floats(conv, target):
    layer = conv()
    x = torch.randn(2, layer.in_channels, 35, 101)
    for model in (nn.Sequential(layer), nn.Sequential(layer, nn.MaxPool2d(2, 3))):
        build = built(frozen(prepared(model, x, "float"), x), x, target=target)
        assert build.inner_loops[0].startswith("winograd")
        assert_agree(build.module(x.numpy()), model(x), tolerance=1e-5)
    assert (open_build(build.folder, 3)(x.numpy()) == build.module(x.numpy())).all()


def test_a_sum_of_zeros_stays_zero_beside_other_pixels():
    x = torch.randn(1, 32, 9, 40) * (torch.arange(40) % 8 == 3)
    model = nn.Sequential(nn.Conv2d(32, 32, 3, bias=False), nn.Conv2d(32, 4, 1))
    compiled(prepared(model, x, skip=["0"]), x)


@pytest.mark.parametrize(
    ("conv", "method", "target"),
    [
        (lambda: nn.Conv2d(3, 20, 7, 2, 3), "int8", "x86"),
        (lambda: nn.Conv2d(1, 9, 5), "int8", "arm-dotprod"),
        (lambda: nn.Conv2d(3, 9, (2, 5), 3, 4, (2, 1)), "int8", "arm-dotprod"),
        (lambda: nn.Conv2d(2, 9, 4, padding=1), "qil:w=4,a=4", "x86-sse4"),
    ],
)
def test_few_channels_share_steps_with_the_next_pixel(conv, method, target):
    layer = conv()
    for width in (9, 37):
        x = torch.randn(2, layer.in_channels, 8, width)
        build = compiled(prepared(nn.Sequential(layer), x, method), x, target=target)
        (written,) = build.module.manifest["steps"][0]["writes"]
        assert written["layout"]["pitch"] == layer.in_channels


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("method", ["float", "int8"])
def test_runs_of_input_pixels_keep_each_channels_parameters(channels, method):
    x = torch.randn(2, channels, 3, 37)
    front = [nn.BatchNorm2d(channels), nn.PReLU(channels)]
    nn.init.uniform_(front[1].weight)
    compiled(prepared(nn.Sequential(*front, nn.Conv2d(channels, 5, 5, padding=2)), x, method), x)


@pytest.mark.parametrize(
    ("side", "result", "in_place"),
    [
        (8, lambda net, x: net.conv(x) + x, True),
        (8, lambda net, x: (net.conv(x) + x, x.mean((2, 3))), False),  # it is read again
        (37, lambda net, x: net.conv(x) + x, False),  # overlapping tiles would add it twice
    ],
)
def test_a_sum_overwrites_its_shortcut_only_where_that_is_safe(side, result, in_place):
    x, target = torch.randn(2, 3, side, side), find_target("x86")
    layers = {"stem": nn.Conv2d(3, 64, 1), "conv": nn.Conv2d(64, 64, 3, padding=1)}
    model = Lambda(lambda net, x: result(net, net.stem(x)), **layers)
    net = prepared(model, x, skip=["stem"])
    program = plan_program(lower(qcompile.freeze(net), target), target)
    assert any(call.step.overwrites for call in program.calls) == in_place
    build = compiled(net, x, target=target)
    assert_agree(load(build.folder, threads=3)(x.numpy()), net(x))


@pytest.mark.parametrize(
    ("target", "stride", "window"), [("host", 1, 3), ("x86", 2, 3), ("arm", 2, 5)]
)
def test_a_wide_tensor_passes_between_layers_a_few_rows_at_a_time(target, stride, window):
    x = torch.randn(2, 8, 91, 75)
    model = nn.Sequential(
        *(nn.Conv2d(8, 100, 1), nn.ReLU6()),
        *(nn.Conv2d(100, 100, window, stride, window // 2, groups=100), nn.ReLU6()),
        nn.Conv2d(100, 12, 1),
    )
    graph = qcompile.freeze(prepared(model, x, "int8"))
    build = built(graph, x, target=target)
    expand, depthwise, _ = build.module.manifest["layers"]
    assert expand["step"] == depthwise["step"]
    assert build.module.manifest["arena_bytes"] < 91 * 75 * 100
    assert (open_build(build.folder, 3)(x.numpy()) == graph(x.numpy())).mean() > 0.99
    assert (open_build(build.folder, 3)(x.numpy()) == build.module(x.numpy())).all()


def test_joined_tensors_are_never_stored_as_floats():
    def forward(net, x):
        first = torch.cat([net.a(x), net.b(x)], 1)
        return net.last(torch.cat([first, net.c(x)], 1).relu())

    layers = {name: nn.Conv2d(3, width, 1) for name, width in zip("abc", (5, 16, 23), strict=True)}
    x = torch.randn(2, 3, 6, 7)
    build = compiled(prepared(Lambda(forward, last=nn.Conv2d(44, 4, 3), **layers), x, "int8"), x)
    assert build.ops.count("concat") == 1
    writes = [write for step in build.module.manifest["steps"] for write in step["writes"]]
    assert [w["layout"]["encoding"]["dtype"] for w in writes].count("float32") == 1  # the output


def test_a_shortcut_of_codes_is_stored_as_bytes():
    x = ops.Input((32, 5, 6))()
    levels = ops.Decode()(ops.Round(-128, 127)(ops.Affine(30)(x)))
    weights = ir.Codebook.of(np.eye(32)[::-1].reshape(32, 1, 1, 32), np.array([0, 1]))
    y = ops.Add()(ops.Affine(0.5)(ops.Conv(weights)(levels)), ops.Affine(0.25)(levels))
    build = built(ir.Graph.of([x], [y]), torch.randn(2, 32, 5, 6))
    stored = build.module.manifest["steps"][0]["writes"]
    assert "float32" not in [write["layout"]["encoding"]["dtype"] for write in stored]
