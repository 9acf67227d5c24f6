from itertools import product

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qcompile
from qcompile.models import lenet300
from qcompile.quantizers.scores import ScoredParameter, hardmax, softmax, sparsemax
from qcompile.runtime import read_manifest
from qcompile.training import Loop
from support import frozen

LEVELS = torch.tensor([-2.0, 0.0, 1.0])
SIMPLEX = (
    torch.tensor([(a, b, 200 - a - b) for a, b in product(range(201), repeat=2) if a + b <= 200])
    / 200
)


def loop_for(model, x, method, lr, steps=100):
    net = qcompile.prepare(model, x, method)
    return Loop(net, torch.optim.SGD(net.parameters(), lr), steps, steps_per_epoch=10)


@pytest.mark.parametrize("beta", [0.3, 2.0])
def test_projections_against_brute_force(beta):
    scores = torch.randn(3, 40)
    alignment = SIMPLEX @ (beta * scores)
    entropy = -torch.xlogy(SIMPLEX, SIMPLEX).sum(1, keepdim=True)
    distance = torch.cdist(SIMPLEX, beta * scores.T)
    assert_close(
        softmax(scores, beta).T, SIMPLEX[(alignment + entropy).argmax(0)], atol=0.01, rtol=0
    )
    assert_close(sparsemax(scores, beta).T, SIMPLEX[distance.argmin(0)], atol=0.01, rtol=0)
    assert_close(hardmax(scores).T, SIMPLEX[alignment.argmax(0)])
    assert hardmax(torch.zeros(3, 1)).flatten().tolist() == [0, 0, 1]


@pytest.mark.parametrize("projection", ["softmax", "exact-softmax", "sparsemax"])
def test_gradients_are_the_stated_matrices(projection):
    quantizer = ScoredParameter(torch.ones(1), LEVELS.tolist(), projection, 1)
    quantizer.scores.data, quantizer.beta = torch.tensor([[0.3], [-0.9], [0.1]]), 2.0
    quantizer(torch.ones(1)).values.backward()
    u, m = (2 * quantizer.scores.detach()).softmax(0), torch.tensor([[1.0], [0], [1]])
    jacobian = {
        "softmax": torch.eye(3) - u @ u.T,
        "exact-softmax": u.flatten().diag() - u @ u.T,
        "sparsemax": m.flatten().diag() - m @ m.T / 2,
    }[projection]
    assert_close(quantizer.scores.grad.flatten(), 2 * jacobian @ LEVELS)


def test_picm_takes_binary_connects_steps_at_half_the_rate():
    model, x, y = (
        nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)),
        torch.randn(30, 6),
        torch.randint(3, (30,)),
    )
    picm, bc = loop_for(model, x, "picm", 0.02), loop_for(model, x, "bc", 0.04)
    pairs = list(zip(picm.methods[0].quantized(), bc.methods[0].quantized(), strict=True))
    for (_, scored), (latent, _) in pairs:
        scored.scores.data = torch.stack([-latent.data, latent.data]) / 2
    first_signs = bc.net.get_parameter("0.weight").sign()
    for _ in range(25):
        assert picm.advance(x, y) == pytest.approx(bc.advance(x, y))
    assert not torch.equal(first_signs, bc.net.get_parameter("0.weight").sign())
    for (_, scored), (latent, _) in pairs:
        assert_close(scored.scores[1] - scored.scores[0], latent)


def test_beta_grows_in_steps_up_to_its_cap():
    x, y = torch.randn(4, 3), torch.randint(2, (4,))
    loop = loop_for(nn.Linear(3, 2), x, "pmf:rho=2,every=2,beta_max=5", 0.01)
    betas = []
    for _ in range(8):
        loop.advance(x, y)
        betas.append(loop.metrics()["pmf/beta"])
    assert betas == [1, 1, 2, 2, 4, 4, 5, 5]


@pytest.mark.parametrize("method", ["pmf", "pgd", "picm"])
def test_every_parameter_takes_a_level_in_eval_mode(method):
    net = qcompile.prepare(
        nn.Sequential(nn.Linear(40, 30)), torch.eye(40), f"{method}:levels=-0.5/0.1/2"
    ).eval()
    bias = net(torch.zeros(1, 40))
    values = torch.cat([bias, net(torch.eye(40)) - bias]).detach()
    assert values.round(decimals=4).unique().tolist() == pytest.approx([-0.5, 0.1, 2])
    frozen(net, torch.eye(40))


def test_proxquant_pulls_by_the_epoch_and_then_holds_its_signs():
    layer, x, y = nn.Linear(3, 1, bias=False), torch.zeros(2, 3), torch.zeros(2, dtype=torch.long)
    layer.weight.data = torch.tensor([[0.2, -0.1, 0.999]])
    loop = loop_for(nn.Sequential(layer), x, "proxquant:rate=0.01,layers=0", 0.5, steps=30)
    weight = loop.net.get_parameter("0.weight")
    for _ in range(20):
        loop.advance(x, y)
    assert_close(weight, torch.tensor([[0.35, -0.25, 1]]))  # 10 steps of 0.005, and 10 of 0.01
    loop.advance(x, y)
    assert weight.tolist() == [[1, -1, 1]]


def test_lenet300_fits_40_kb_and_int8_inputs_make_it_integer():
    x = torch.randn(2, 1, 28, 28)
    for methods, kernels in (("pmf", ["float"]), (["pmf", "int8"], ["int8", "popcount"])):
        net = qcompile.prepare(lenet300(), x, methods)
        qcompile.calibrate(net, x)
        graph = qcompile.freeze(net)
        manifest = read_manifest(qcompile.build(graph, "x86-avx512", "build"))
        assert manifest["weight_bytes"] <= 40_000
        assert manifest["layers"][0]["kernel"] in kernels


def test_proxquant_leaves_biases_and_the_last_layer_in_float():
    net = qcompile.prepare(lenet300(), torch.randn(2, 1, 28, 28), "proxquant")
    layers = qcompile.ir.summarize(qcompile.freeze(net))["layers"]
    assert [layer["weight_bits"] for layer in layers] == [1, 1, 32]
    assert net.get_submodule("hidden1.fc").bias_quantizer is None
