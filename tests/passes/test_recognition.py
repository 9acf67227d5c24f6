"""Models that quantize for themselves, in the ways that people write it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qcompile
from qcompile.ir import Codebook, ops
from qcompile.passes import run_passes
from qcompile.passes.lowering import simplifications
from support import Lambda, assert_agree, built, op_names

X = torch.randn(4, 8, 6, 6, generator=torch.Generator().manual_seed(0))
X[0, :, 2], X[1, :, 3] = 0.0, -0.0
SHIFT = torch.linspace(-1, 1, 8).view(1, 8, 1, 1)


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        y = x.new_empty(x.shape)
        y[x >= 0] = 1
        y[x < 0] = -1
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() <= 1)


def polynomial_estimator(x):
    below, negative, inside = ((x < bound).type(torch.float32) for bound in (-1, 0, 1))
    soft = -1 * below + (x * x + 2 * x) * (1 - below)
    soft = soft * negative + (-x * x + 2 * x) * (1 - negative)
    soft = soft * inside + 1 * (1 - inside)
    return x.sign().detach() - soft.detach() + soft


def assigned_data(x):
    y = x.clone()
    y.data = y.data.sign()
    return y


def assigned_in_turn(x):
    y = x.clone()
    y[y > 0] = 1
    y[y <= 0] = -1
    return y


def through(hard, soft):
    return soft + (hard - soft).detach()


BINARY, TERNARY = (-1, 1), (-1, 0, 1)
ACTIVATIONS = {
    "sign": (torch.sign, TERNARY),
    "sign without zero": (lambda x: (x.sign() + 0.5).sign(), BINARY),
    "comparison": (lambda x: (x > 0).float() * 2 - 1, BINARY),
    "step": (lambda x: (x > 0.5).float(), (0, 1)),
    "where": (lambda x: torch.where(x >= 0, torch.ones_like(x), -torch.ones_like(x)), BINARY),
    "falling in some channels": (lambda x: torch.where(x * SHIFT < 0.1, 0.3, -0.3), BINARY),
    "function": (Sign.apply, BINARY),
    "assigned in turn": (assigned_in_turn, BINARY),
    "assigned data": (assigned_data, TERNARY),
    "estimator": (lambda x: through(Sign.apply(x), x.clamp(-1, 1)), BINARY),
    "polynomial estimator": (polynomial_estimator, TERNARY),
    "shifted": (lambda x: Sign.apply(x + SHIFT.expand_as(x)) * 0.7, BINARY),
    "dead zone": (lambda x: x.sign() * (x.abs() > 0.5), TERNARY),
    "not monotonic": (lambda x: (x.abs() > 0.5).float(), (0, 1)),
    "two bits": (lambda x: through((x.clamp(0, 1) * 3).round() / 3, x), range(4)),
    "floor": (lambda x: (x * 2 + 0.5).floor().clamp(-3, 4) / 2, range(-3, 5)),
    "eight bits": (
        lambda x: through((x / 0.02).round(), x / 0.02).clamp(-128, 127) * 0.02,
        range(-128, 128),
    ),
    "zero point": (lambda x: (((x / 0.3).round() + 5).clamp(0, 15) - 5) * 0.3, range(-5, 11)),
    "offset": (lambda x: ((x - 0.123) / 0.3).round().clamp(0, 7) * 0.3 + 0.123, range(8)),
    "zero padding": (lambda x: F.pad(Sign.apply(x), (1, 0, 2, 1)), BINARY),
    "padding with ones": (lambda x: F.pad(Sign.apply(x), (1, 1, 1, 1), value=1), BINARY),
    "reflection": (lambda x: F.pad(Sign.apply(x), (1, 1, 1, 1), "reflect"), BINARY),
    "pool": (lambda x: F.max_pool2d(Sign.apply(x), 2).transpose(2, 3) / 2, BINARY),
    "join": (lambda x: torch.cat([Sign.apply(x[:, :3]), Sign.apply(-x[:, 3:])], 1), BINARY),
}


def filter_scale(w):
    return w.abs().mean((1, 2, 3), keepdim=True)


def symmetric(w, largest):
    step = w.abs().amax((1, 2, 3), keepdim=True) / largest
    return through((w / step).round() * step, w)


WEIGHTS = {
    "sign": (torch.sign, 1),
    "scaled": (lambda w: through(w.sign() * filter_scale(w), w.clamp(-1, 1)), 1),
    "ternary": (lambda w: w.sign() * (w.abs() > filter_scale(w)) * filter_scale(w), 2),
    "odd levels": (lambda w: 2 * ((w / w.abs().max() / 2 + 0.5) * 7).round() / 7 - 1, 3),
    "eight bits": (lambda w: symmetric(w, 127), 8),
}


def own_layer(activation, weights):
    def forward(m, x):
        return F.conv2d(activation(x), weights(m.flat.view(5, 8, 3, 3)), m.bias, padding=1)

    flat, bias = nn.Parameter(torch.randn(5 * 8 * 9, 1) / 10), nn.Parameter(torch.randn(5))
    return Lambda(forward, flat=flat, bias=bias)


def lowered_layer(model):
    graph = run_passes(qcompile.freeze(qcompile.prepare(model, X, "float")), simplifications())
    assert_agree(graph(X.numpy()), model(X), tolerance=1e-5)
    (layer,) = (node for node in graph.nodes if isinstance(node.op, ops.Conv))
    return graph, layer


@pytest.mark.parametrize("style", ACTIVATIONS)
def test_activations_become_codes(style):
    activation, levels = ACTIVATIONS[style]
    graph, layer = lowered_layer(own_layer(activation, torch.sign))
    assert layer.input.input.type.levels == tuple(levels)
    assert not {"select", "multiply", "nearest", "floor"} & set(op_names(graph))
    assert ("round" in op_names(graph)) == (len(levels) > 4 and style != "floor")


@pytest.mark.parametrize("activation", [Sign.apply, torch.tanh])
@pytest.mark.parametrize("style", WEIGHTS)
def test_weights_are_known_by_their_values(style, activation):
    weights, bits = WEIGHTS[style]
    assert lowered_layer(own_layer(activation, weights))[1].op.weight_bits == bits


@pytest.mark.parametrize(
    "activation",
    [
        torch.round,
        lambda x: x.sign() * x.abs().sqrt(),
        lambda x: torch.where((x > 0.5) & (x < 0.501), x, Sign.apply(x)),
        lambda x: Sign.apply(x) + 1e-3 * x,
        lambda x: Sign.apply(x) * x.abs().mean(1, keepdim=True),
        lambda x: F.avg_pool2d(Sign.apply(x), 2),
        lambda x: torch.cat([Sign.apply(x[:, :3]), x[:, 3:]], 1),
    ],
)
def test_what_is_no_staircase_stays_in_float(activation):
    assert not isinstance(lowered_layer(own_layer(activation, torch.sign))[1].input.op, ops.Decode)


def test_weights_that_are_nearly_binary_stay_in_float():
    _, layer = lowered_layer(own_layer(Sign.apply, lambda w: w.sign() + w / 100))
    assert not isinstance(layer.op.weight, Codebook)


@pytest.mark.parametrize(("shift", "levels"), [(0.5, BINARY), (0.0, TERNARY)])
def test_a_sign_keeps_its_zero_only_where_a_sum_can_reach_it(shift, levels):
    def forward(m, x):
        sums = F.conv2d(Sign.apply(x), m.first.sign())
        return F.conv2d((sums + shift).sign(), m.second.sign())

    model = Lambda(forward, first=torch.randn(8, 8, 1, 1), second=torch.randn(2, 8, 1, 1))
    graph = run_passes(qcompile.freeze(qcompile.prepare(model, X, "float")), simplifications())
    assert_agree(graph(X.numpy()), model(X), tolerance=0)
    assert [node.type.levels for node in graph.nodes if node.op.name == "threshold"][1] == levels


class AssigningConv(nn.Conv2d):
    """It keeps its real weights beside the parameter, which it overwrites with their signs."""

    def forward(self, x):
        x.data = x.data.sign()
        if not hasattr(self.weight, "real_values"):
            self.weight.real_values = self.weight.data.clone()
        self.weight.data = self.weight.real_values.sign()
        return super().forward(x)


class EstimatingConv(nn.Conv2d):
    def forward(self, x):
        weight = WEIGHTS["scaled"][0](self.weight)
        return F.conv2d(polynomial_estimator(x), weight, None, self.stride, self.padding)


class BinaryLinear(nn.Linear):
    def forward(self, x):
        return F.linear(Sign.apply(x), Sign.apply(self.weight), self.bias)


def binary_network():
    def norm(channels):
        module = nn.BatchNorm2d(channels)
        nn.init.normal_(module.weight), nn.init.normal_(module.bias)
        return module

    shortcut = Lambda(
        lambda m, x: m.norm(m.conv(x)) + x, conv=EstimatingConv(32, 32, 3, 1, 1), norm=norm(32)
    )
    return nn.Sequential(
        *(nn.Conv2d(8, 32, 1), norm(32), shortcut, nn.Hardtanh()),
        *(AssigningConv(32, 32, 3), nn.MaxPool2d(2), norm(32), nn.Flatten(), BinaryLinear(128, 5)),
    ).eval()


def test_a_binary_network_loads_its_checkpoint_and_runs_on_popcounts():
    trained = binary_network()
    net = qcompile.prepare(binary_network(), X, "float")
    net.load_state_dict(trained.state_dict())
    build = built(qcompile.freeze(net), X)
    assert build.kernels == ["float", "popcount", "popcount", "popcount"]
    assert_agree(build.module(X.numpy()), trained(X))


@pytest.mark.filterwarnings("ignore")
def test_a_binary_network_runs_on_popcounts_through_onnx():
    layers = (own_layer(activation, WEIGHTS["scaled"][0]) for activation in SPELLINGS_IN_ONNX)
    model = Lambda(lambda m, x: [layer(x) for layer in m.layers], layers=nn.ModuleList(layers))
    torch.onnx.export(model.eval(), (X[:1],), "model.onnx", dynamo=False)
    build = built(qcompile.import_onnx("model.onnx"), X)
    assert set(build.kernels) == {"popcount"}
    assert_agree(build.module(X.numpy()), model(X))


SPELLINGS_IN_ONNX = [
    ACTIVATIONS[style][0] for style in ("comparison", "where", "polynomial estimator")
] + [lambda x: F.pad((x + SHIFT.expand_as(x)).sign(), (1, 1, 1, 1), value=-1)]


def test_a_network_that_rounds_to_eight_bits_runs_on_int8():
    model = own_layer(ACTIVATIONS["eight bits"][0], WEIGHTS["eight bits"][0])
    build = built(qcompile.freeze(qcompile.prepare(model, X, "float")), X)
    assert build.kernels == ["int8"]
    np.testing.assert_allclose(build.module(X.numpy()), model(X).detach(), atol=1e-4)
