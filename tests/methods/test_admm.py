from itertools import product

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qcompile
from qcompile.methods.admm import LEVELS
from qcompile.quantizers.projected import project
from qcompile.training import Loop


def half_squared_error(outputs, targets):
    return (outputs - targets).square().sum() / 2


def quadratic(start, method, lr, steps, *after):
    """A loop whose loss, on the identity matrix, is half the weights' distance from the target."""
    layer = nn.Linear(len(start), 1, bias=False)
    layer.weight.data = torch.tensor([start])
    net = qcompile.prepare(nn.Sequential(layer, *after), torch.eye(len(start)), method, [])
    optimizer = torch.optim.SGD(net.parameters(), lr)
    return Loop(net, optimizer, steps, 10_000, criterion=half_squared_error), net.get_submodule("0")


def best_by_brute_force(target, levels):
    candidates = torch.tensor(list(product(levels, repeat=len(target))), dtype=torch.float32)
    scales = (candidates @ target / candidates.square().sum(1).clamp(min=1)).clamp(min=0)
    points = candidates * scales[:, None]
    return points[(points - target).norm(dim=1).argmin()]


@pytest.mark.parametrize("name", ["binary", "ternary", "2", "4"])
def test_the_projection_against_brute_force(name):
    for target in torch.randn(20, 5):
        values, scale = project(target, torch.tensor(LEVELS[name], dtype=torch.float32))
        assert_close(values * scale, best_by_brute_force(target, LEVELS[name]))


@pytest.mark.parametrize("prediction", [1.0, 0.5, 0.0])
def test_one_extragradient_step_by_hand(prediction):
    method = f"admm:levels=binary,rho=5,every=9,prediction={prediction},batch_norm_batches=0"
    loop, layer = quadratic([3.0, -1.0], method, lr=0.1, steps=10)
    start, target, discrete = (
        torch.tensor([3.0, -1]),
        torch.tensor([1.0, 2]),
        torch.tensor([2.0, -2]),
    )

    def gradient(w):
        return (w - target) + 5 / start.square().sum() * (w - discrete)

    loop.advance(torch.eye(2), target[:, None])
    assert_close(
        layer.weight[0], start - 0.1 * gradient(start - 0.1 * prediction * gradient(start))
    )


def test_a_step_updates_batch_norm_and_adam_once():
    loop, layer = quadratic([3.0, -1.0], "admm", 0.1, 10, nn.BatchNorm1d(1))
    loop.optimizer = torch.optim.Adam(loop.net.parameters())
    loop.advance(torch.eye(2), torch.zeros(2, 1))
    assert loop.net.get_buffer("1.running_mean").item() == pytest.approx(0.1)
    assert loop.optimizer.state[layer.weight]["step"] == 1


def test_the_dual_update_by_hand():
    method = "admm:levels=binary,rho=1,final_rho=4,every=1,batch_norm_batches=0"
    loop, layer = quadratic([3.0, -1.0], method, lr=0, steps=2)
    loop.advance(torch.eye(2), torch.zeros(2, 1))
    assert_close(
        layer.weight_quantizer.dual, torch.tensor([[0.5, 0.5]])
    )  # (W - G) / 2, as rho doubled
    assert loop.metrics() == pytest.approx(
        {"admm/primal_residual": 2**0.5, "admm/dual_residual": 0, "admm/rho": 2}
    )


@pytest.mark.parametrize("name", ["binary", "ternary", "2"])
def test_it_reaches_the_optimum_of_a_quadratic(name):
    target = torch.tensor([1.9, -1.1, 0.15, 2.2, -0.8])
    method = f"admm:levels={name},rho=0.7,final_rho=7,every=10,batch_norm_batches=0"
    loop, layer = quadratic([-1.0, 1.0, -0.5, 0.1, 0.3], method, lr=0.15, steps=500)
    for _ in range(loop.steps):
        loop.advance(torch.eye(5), target[:, None])
    optimum = best_by_brute_force(target, LEVELS[name])
    assert_close(
        qcompile.freeze(loop.net)(torch.eye(5).numpy())[:, 0], optimum.numpy(), atol=1e-3, rtol=0
    )
    assert_close(layer.weight[0], optimum, atol=0.02, rtol=0)


def test_the_float_parameters_settle_on_the_weights_that_ship():
    layer = nn.Linear(2, 1)
    layer.weight.data = torch.tensor([[3.0, 1.0]])
    method = "admm:levels=binary,rho=0.001,final_rho=0.001,until=0.02,batch_norm_batches=0"
    net = qcompile.prepare(nn.Sequential(layer), torch.eye(2), method, [])
    loop = Loop(net, torch.optim.SGD(net.parameters(), 0.2), 50, 50, criterion=half_squared_error)
    x, wanted = torch.tensor([[0.0, 1.0]]), torch.tensor([[1.0]])
    for _ in range(loop.steps):
        loop.advance(x, wanted)
    loop.finish()
    assert_close(net(x), wanted, atol=1e-3, rtol=0)


def test_a_plain_loop_is_told_and_still_ships_what_it_trained():
    net = qcompile.prepare(nn.Sequential(nn.Linear(3, 1, False)), torch.ones(2, 3), "admm", ())
    optimizer, wanted = torch.optim.SGD(net.parameters(), 0.5), torch.tensor([[2.0], [0], [-2]])
    with pytest.warns(UserWarning, match="admm will only act if qcompile.training.Loop"):
        (net(torch.eye(3)) - wanted).square().sum().backward()
    optimizer.step()
    torch.testing.assert_close(torch.tensor(qcompile.freeze(net)(torch.eye(3).numpy())), wanted)
