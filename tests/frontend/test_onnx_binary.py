"""Networks that binarize in their own `forward`, exported to ONNX as plain float ops."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qcompile
from qcompile.ir import summarize
from support import assert_agree, built, unsettle

pytestmark = pytest.mark.filterwarnings("ignore")


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sign()


def bireal_sign(x):
    below = [(x < bound).float() for bound in (-1, 0, 1)]
    soft = -below[0] + (x * x + 2 * x) * (1 - below[0])
    soft = soft * below[1] + (2 * x - x * x) * (1 - below[1])
    soft = soft * below[2] + (1 - below[2])
    return x.sign().detach() - soft.detach() + soft


SIGNS = {
    "function": Sign.apply,
    "where": lambda x: torch.where(x >= 0, 1.0, -1.0),
    "where of ones": lambda x: torch.where(x > 0, torch.ones_like(x), -torch.ones_like(x)),
    "comparison": lambda x: (x > 0).float() * 2 - 1,
    "twice": lambda x: (x.sign() + 0.1).sign(),
    "rounding": lambda x: x.add(1).div(2).clamp(0, 1).round().mul(2).sub(1),
    "straight through": lambda x: x.sign().detach() - x.clamp(-1, 1).detach() + x.clamp(-1, 1),
    "bireal": bireal_sign,
}


class Binary(nn.Module):
    """Scaled signs of weights, on signs that come through a shift, a pad, a join and a pool."""

    def __init__(self, sign):
        super().__init__()
        self.sign, self.norm = sign, nn.BatchNorm2d(32)
        self.shift = nn.Parameter(torch.randn(1, 32, 1, 1) / 4)
        shapes = (32, 32, 3, 3), (8, 64, 3, 3), (5, 32)
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def weight(self, number):
        real = self.weights[number]
        scale = real.abs().mean(tuple(range(1, real.dim())), keepdim=True)
        return scale * self.sign(real)

    def forward(self, x):
        a = self.sign(x + self.shift.expand_as(x))
        b = self.sign(
            self.norm(functional.conv2d(functional.pad(a, (1, 1, 1, 1)), self.weight(0))) + x
        )
        c = functional.conv2d(torch.cat([a, b], 1), self.weight(1), padding=1)
        d = functional.max_pool2d(self.sign(c + 0.01), 2)
        return functional.linear(d.flatten(1), self.weight(2))


@pytest.mark.parametrize("name", SIGNS)
def test_every_binary_layer_runs_on_popcounts(name):
    x = torch.randn(4, 32, 4, 4)
    model = unsettle(Binary(SIGNS[name]), x)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}}
    torch.onnx.export(model, (x[:1],), "model.onnx", dynamo=False, **options)
    x[0, :, 0, 0] = -model.shift.data.flatten()  # a sign's argument is exactly zero
    graph = qcompile.import_onnx("model.onnx")
    assert [layer["weight_bits"] for layer in summarize(graph)["layers"]] == [1] * 3
    build = built(graph, x)
    assert build.kernels == ["popcount"] * 3
    assert_agree(build.module(x.numpy()), model(x))
