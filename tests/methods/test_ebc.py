import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile import ir
from qcompile.ir import Codebook, ops
from qcompile.methods.ebc.actor_critic import ActorCritic
from qcompile.methods.ebc.method import correlation, share_out
from qcompile.quantizers import QuantizedLayer
from qcompile.quantizers.mixture import MixtureWeights
from qcompile.training import train
from support import ALL_TARGETS, assert_agree, built, tiny_recipe


def test_the_agents_learn_a_known_best_action():
    team, alive = ActorCritic(32, lr=0.01, discount=0.0), torch.ones(32, dtype=torch.bool)
    states, best = torch.randn(32, 5) / 10, torch.tensor([1.0, -1.0, 1.0])
    for _ in range(200):
        team.learn(team.act(states, alive) @ best / 3, states, states, alive)
    assert (team.act(states, alive).mean(0) * best > 0.7).all()


def test_correlation_is_that_of_each_weights_input_and_output():
    x, layer = torch.randn(200, 3), QuantizedLayer(nn.Linear(3, 2))
    y = layer(x).detach()
    expected = np.corrcoef(y.T, x.T)[:2, 2:]
    np.testing.assert_allclose(correlation(layer, x, y), expected, atol=1e-4)


def test_of_equal_weights_the_less_correlated_are_pruned():
    weight = torch.ones(1, 4)
    mixture = MixtureWeights(weight, slots=4)
    mixture.correlation.copy_(torch.tensor([[0.1, 0.9, 0.2, 0.8]]))
    mixture.assign(weight, kept=0.5)
    assert mixture.members.tolist() == [[0, 2, 0, 2]]


@pytest.mark.parametrize(("held", "stays"), [(2, False), (3, True)])
def test_an_agent_with_a_thousandth_of_the_weights_is_deleted(held, stays):
    mixture = MixtureWeights(torch.randn(1, 2000), slots=4)
    mixture.members.fill_(2)[0, :held] = 1
    mixture.delete_rare(1e-3)
    assert mixture.alive.tolist() == [True, stays, True, False]


@pytest.mark.parametrize(("spread", "centres"), [(0.299, [0, -1, 1]), (0.3, [0, -1, 0.7, 1.3])])
def test_a_wide_agent_splits_but_zero_never_does(spread, centres):
    mixture = MixtureWeights(torch.randn(1, 100), slots=5)
    mixture.split_wide(torch.tensor([0.9, 0.1, spread, 0.9, 0.9]), 0.3)
    assert mixture.centres[mixture.alive].tolist() == pytest.approx(centres)


def test_small_layers_keep_a_larger_share():
    sizes = [10, 100_000, 1000]
    shares = share_out(0.05, sizes)
    assert shares[1] < shares[2] < shares[0] == 1
    assert np.dot(shares, sizes) == pytest.approx(0.05 * sum(sizes))


@pytest.mark.parametrize("agents", [True, False])
def test_a_run_ends_sparse_and_on_its_codebooks(agents):
    method = f"ebc:keep=0.1,every=5,agents={agents}"
    run = train(tiny_recipe(method, model="lenet300", steps=200), "run")
    summary = ir.summarize(run.graph())
    layers = summary["layers"]
    weights = sum(layer["weights"] for layer in layers)
    assert sum(layer["nonzero_weights"] for layer in layers) <= 0.101 * weights
    assert max(layer["weight_bits"] for layer in layers) == 2
    assert sum(layer["weight_bytes"] for layer in layers) < weights / 8
    assert run.record()["results"]["test"]["top1"] > 0.9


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


def test_a_large_weight_on_a_constant_input_is_pruned_first():
    weight = torch.tensor([[3.0, 0.5, -0.4, 0.01]])
    mixture = MixtureWeights(weight, slots=4)
    mixture.spreads[0] = 0.01
    mixture.correlation.copy_(torch.tensor([[0, 0.1, 0.1, 0.1]]))
    mixture.assign(weight, kept=0.5)
    assert (mixture.members > 0).tolist() == [[False, True, True, False]]
