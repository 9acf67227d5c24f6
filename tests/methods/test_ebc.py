import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qcompile
from qcompile import ir
from qcompile.ir import Codebook, ops
from qcompile.methods.ebc.actor_critic import IDLE, STATE, ActorCritic
from qcompile.methods.ebc.budget import share_out, total_at
from qcompile.methods.ebc.method import correlation
from qcompile.models import lenet300
from qcompile.quantizers import QuantizedLayer
from qcompile.quantizers.mixture import MixtureWeights
from qcompile.training import Loop, train
from qcompile.training.trainer import Trainer
from support import ALL_TARGETS, assert_agree, built, tiny_recipe


def keeping(count, weight, slots=3, correlations=0.5):
    mixture = MixtureWeights(weight, slots)
    mixture.correlation.copy_(torch.tensor(correlations))
    mixture.assign(weight, count, torch.ones(slots))
    return mixture


def used(mixture, weight):
    values, scale, _ = mixture(weight)
    return values * scale


def test_the_agents_learn_a_known_best_action():
    team, groups = ActorCritic(32, lr=0.01, discount=0.0), torch.zeros(32)
    states = torch.randn(32, STATE) / 10
    states[:, 0] = best = torch.tensor([1.0, -1.0]).repeat(16)
    for _ in range(300):
        team.reward(team.act(states, groups, 1.0) * best)
    assert (team.act(states, groups, 0.0) * best > 0.7).all()


def test_a_groups_actions_sum_to_zero_and_idle_agents_take_none():
    actions = ActorCritic(6, 0.01, 0.0).explore(torch.tensor([0, 1, IDLE, 0, 1, IDLE]), 1.0)
    assert_close(actions[:3], -actions[3:])
    assert (actions != 0).tolist() == [True, True, False] * 2


def test_correlation_is_that_of_each_weights_input_and_output():
    x, layer = torch.randn(200, 3), QuantizedLayer(nn.Linear(3, 2))
    y = layer(x).detach()
    expected = np.corrcoef(y.T, x.T)[:2, 2:]
    np.testing.assert_allclose(correlation(layer, x, y), expected, atol=1e-4)


def test_a_large_weight_on_a_constant_input_is_pruned_first():
    mixture = keeping(2, torch.tensor([[3.0, 0.5, -0.4, 0.01]]), correlations=[0, 0.1, 0.1, 0.1])
    assert mixture.members.tolist() == [[0, 2, 1, 0]]


def test_training_uses_the_weights_that_ship_and_every_weight_gets_their_gradient():
    weight = nn.Parameter(torch.tensor([[3.0, 0.1, -1.0, 1.0]]))
    mixture = keeping(3, weight)
    trained = used(mixture, weight)
    assert_close(trained, used(mixture.eval(), weight))
    assert_close(trained, torch.tensor([[2.0, 0, -1, 2]]), atol=0.01, rtol=0)
    (trained * torch.arange(4)).sum().backward()
    assert weight.grad.tolist() == [[0, 1, 2, 3]]


def test_kept_weights_are_drawn_about_their_codewords_and_pruned_ones_stay_zero():
    weight = torch.tensor([[3.0, 1.0, 0.1]]).repeat(4000, 1)
    mixture = keeping(8000, weight)
    mixture.noise = 0.5
    drawn = used(mixture, weight)
    assert_close(
        torch.std_mean(drawn[:, :2]), (torch.tensor(0.5), torch.tensor(2.0)), atol=0.03, rtol=0
    )
    assert not drawn[:, 2].any()


@pytest.mark.parametrize(("grown", "members"), [(1.05, [2, 0]), (1.2, [0, 2])])
def test_a_pruned_weight_returns_once_it_is_clearly_larger(grown, members):
    mixture = keeping(1, torch.tensor([[1.0, 0.1]]))
    mixture.assign(torch.tensor([[1.0, grown]]), 1, torch.ones(3))
    assert mixture.members.tolist() == [members]


@pytest.mark.parametrize(("held", "stays"), [(2, False), (3, True)])
def test_an_agent_with_a_thousandth_of_the_weights_is_deleted(held, stays):
    mixture = MixtureWeights(torch.randn(1, 2000), slots=4)
    mixture.alive[3] = True
    mixture.members.fill_(2)[0, :held] = 3
    mixture.delete_rare(1e-3)
    assert mixture.alive.tolist() == [True, True, True, stays]


@pytest.mark.parametrize(("spread", "centres"), [(0.299, [0, -1, 1]), (0.3, [0, -1, 0.7, 1.3])])
def test_a_wide_agent_splits_but_zero_never_does(spread, centres):
    mixture = MixtureWeights(torch.tensor([[-1.0, 1.0]]), slots=5)
    mixture.spreads.copy_(torch.tensor([0.9, 0.1, spread, 0.9, 0.9]))
    mixture.split_wide(0.3)
    assert mixture.centres[mixture.alive].tolist() == pytest.approx(centres)


def test_small_layers_keep_a_larger_share_and_no_boost_raises_the_total():
    sizes = [10, 64_000, 1000]
    assert share_out(1010, sizes, [1, 1, 1]) == [10, 800, 200]
    assert share_out(1010, sizes, [1, 1, 4]) == [10, 500, 500]
    assert [total_at(progress, 100) for progress in (0, 0.6, 1)] == [400, 100, 100]


@pytest.mark.parametrize("agents", ["true", "random"])
@pytest.mark.parametrize("after", [0.9, 1.1])
def test_an_action_is_kept_only_if_the_loss_falls(agents, after, monkeypatch):
    batch, losses, outputs = (torch.randn(8, 1, 4, 4), torch.arange(8)), [1.0, after], []

    def scripted_loss(training, batch):
        outputs.append(training.net.eval()(batch[0]))
        return losses.pop(0)

    monkeypatch.setattr("qcompile.methods.ebc.method.loss_on", scripted_loss)
    net = qcompile.prepare(lenet300((1, 4, 4)), batch[0], f"ebc:keep=0.1,every=1,agents={agents}")
    Loop(net, torch.optim.SGD(net.parameters(), 0), 100, 100, data=[batch]).advance(*batch)
    assert not torch.equal(*outputs)
    assert torch.equal(net(batch[0]), outputs[after < 1])
    assert bool(net.methods[0].choices.any()) == (after < 1)


@pytest.mark.parametrize("agents", ["true", "false", "random"])
def test_a_run_ends_sparse_and_on_its_codebooks(agents):
    method = f"ebc:keep=0.1,every=5,agents={agents}"
    run = train(tiny_recipe(method, model="lenet300", steps=150), "run")
    layers = ir.summarize(run.graph())["layers"]
    weights = sum(layer["weights"] for layer in layers)
    assert sum(layer["nonzero_weights"] for layer in layers) <= 0.1 * weights
    assert max(layer["weight_bits"] for layer in layers) == 2
    assert sum(layer["weight_bytes"] for layer in layers) < weights / 8
    assert run.record()["results"]["test"]["top1"] > 0.9


def test_keep_best_never_ships_an_epoch_with_too_many_weights(monkeypatch):
    monkeypatch.setattr(Trainer, "_validate", lambda trainer: {"top1": -trainer.step})
    run = train(tiny_recipe("ebc:keep=0.1", steps=40, validation=1200, keep_best=True), "run")
    layers = ir.summarize(run.graph())["layers"]
    assert sum(x["nonzero_weights"] for x in layers) <= 0.1 * sum(x["weights"] for x in layers)


@pytest.mark.parametrize("target", [x for x in ALL_TARGETS if not x.startswith("cortex")])
@pytest.mark.parametrize(("share", "skips"), [(0.002, True), (0.5, False)])
def test_a_kernel_skips_zeros_where_that_is_faster(target, share, skips):
    random = np.random.default_rng(0)

    def sparse(*shape):
        values = random.choice([-3, 5], shape) * (random.random(shape) < share)
        return Codebook.of(values, np.array([-3, 0, 5]))

    x = ops.Input((50, 6, 5))()
    floats = ops.Conv(sparse(37, 3, 3, 50), ir.Window((3, 3), padding=((1, 1), (1, 1))))(x)
    integers = ops.Conv(sparse(20, 2, 2, 50), ir.Window((2, 2)))(ops.Decode()(ops.Round(-9, 99)(x)))
    graph = ir.Graph.of([x], [floats, ops.Affine()(integers)])
    sample = random.normal(0, 9, (2, 50, 6, 5)).astype(np.float32)
    build = built(graph, sample, target=target)
    assert [name.startswith("sparse") for name in build.inner_loops] == [skips] * 2
    assert_agree(build.module(sample), graph(sample))
    two_bits_each = (48 * 450 + 32 * 200) // 4  # with the filters filled up to whole blocks
    assert build.module.manifest["weight_bytes"] < (1000 if skips else 1.05 * two_bits_each)
    assert qcompile.ir.load(build.folder).nodes[1].op.values.tolist() == floats.op.values.tolist()
