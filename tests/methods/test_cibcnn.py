import json

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile import QCompileError
from qcompile.methods.cibcnn import graphs
from qcompile.methods.cibcnn.judge import Judge
from qcompile.methods.cibcnn.miner import LayerView, Miner, Rules
from qcompile.quantizers.interactions import Interactions
from qcompile.training import train
from support import ALL_TARGETS, compiled, op_names, prepared, tiny_recipe


def nudge(teacher, influence, fan_in=288, unit=0.001):
    """What a teacher with this sum adds to its student."""
    pair = Interactions(2, fan_in, unit)
    pair.edges[0, 1] = influence
    return int(pair(torch.tensor([[float(teacher), 0.0]]))[0, 1])


def test_the_papers_example():
    sums = (-288, -96, -95, 0, 96, 97, 288)
    assert [nudge(p, 3) for p in sums] == [-1, -1, 0, 0, 0, 1, 1]
    assert [nudge(p, -3) for p in sums] == [1, 1, 0, 0, 0, -1, -1]


@pytest.mark.parametrize("fan_in", [45, 64])
@pytest.mark.parametrize("influence", [3, -3, 5, -5, 7])
def test_every_bin_boundary(fan_in, influence):
    bins, unit = abs(influence), int(0.1 * fan_in) + 1
    for p in range(-fan_in, fan_in + 1):
        k = next(k for k in range(bins) if (p + fan_in) * bins <= 2 * fan_in * (k + 1))
        assert nudge(p, influence, fan_in, 0.1) == np.sign(influence) * (k - bins // 2) * unit


def test_teachers_are_read_unmodified_and_get_no_gradient():
    chain = Interactions(3, 9, 0)
    chain.edges[0, 1] = chain.edges[1, 2] = 3
    sums = torch.tensor([[9.0, 3.0, 0.0]], requires_grad=True)
    nudged = chain(sums)
    nudged[0, 1].backward()
    assert nudged.tolist() == [[9, 4, 0]] and sums.grad.tolist() == [[0, 1, 0]]


@pytest.fixture
def model():
    return nn.Sequential(
        *(nn.Conv2d(5, 37, 3, padding=1), nn.BatchNorm2d(37)),
        *(nn.Conv2d(37, 70, 2), nn.MaxPool2d(2), nn.BatchNorm2d(70), nn.Flatten()),
        nn.Linear(280, 6),
    )


def test_an_empty_graph_is_the_plain_network(model):
    x = torch.randn(4, 5, 6, 6)
    plain, empty = (
        qcompile.freeze(qcompile.prepare(model, x, methods, skip=()))
        for methods in ("bireal", ["bireal", "cibcnn"])
    )
    assert op_names(plain) == op_names(empty) and (plain(x.numpy()) == empty(x.numpy())).all()


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("density", [0.02, 0.3])
@pytest.mark.sweep
def test_interactions_compile_exactly(model, target, density):
    x = torch.randn(4, 5, 6, 6)
    net = prepared(model, x, ["xnor", f"cibcnn:graph=random,density={density},unit=0.03"])
    silent = net(x)
    for module in net.modules():
        if isinstance(module, Interactions):
            module.reach.fill_(12)
    assert not torch.equal(net(x), silent)
    build = compiled(net, x, target=target)
    with_edges = sum(bool(m.edges.any()) for m in net.modules() if isinstance(m, Interactions))
    assert build.kernels == ["popcount"] * 3 and build.ops.count("nudge") == with_edges


def test_it_needs_one_bit_layers(model):
    with pytest.raises(QCompileError, match="needs layers with 1-bit weights and inputs"):
        qcompile.prepare(model, torch.randn(2, 5, 6, 6), ["dorefa", "cibcnn"])


def is_acyclic(edges):
    return not np.linalg.matrix_power((edges != 0).double().numpy(), len(edges)).any()


def test_no_choice_of_places_closes_a_cycle():
    edges = graphs.random_graph(12, 0.1, 2, torch.Generator())
    assert is_acyclic(edges) and int(edges.count_nonzero()) == 13
    edges.view(-1)[graphs.without_cycles(edges, torch.randperm(144))] = 3
    assert is_acyclic(edges) and int(edges.count_nonzero()) == 66


def test_the_miner_learns_which_edges_pay():
    """A student agrees more for each edge whose K has the sign of the evidence, and less if not."""
    evidence = torch.randn(16, 16).sign()

    empty, tried = torch.zeros(16, 16, dtype=torch.int8), []

    def environment(edges):
        tried.append(edges[0].sign() * evidence)
        view = LayerView(torch.zeros(16, 16), evidence.expand(2, -1, -1), tried[-1].sum(0) / 300)
        return 0.0, [view]

    def share_that_pays(episodes):
        tried.clear()
        for _ in range(episodes):
            miner.episode([empty], environment, lambda _: False)
        return float((torch.stack(tried) > 0).sum() / torch.stack(tried).count_nonzero())

    miner = Miner(Rules(0.1, 2, 0.003, 300), lr=0.02)
    first, _, last = map(share_that_pays, (5, 60, 10))
    assert first < 0.75 and last > 0.9


@pytest.mark.parametrize("helps", [False, True])
def test_a_move_is_kept_only_if_the_judge_accepts_it(helps):
    view = LayerView(torch.ones(16, 16), torch.ones(2, 16, 16), torch.zeros(16))
    miner, edges = Miner(Rules(0.1, 2, 0.003, 300), lr=0.02), [torch.zeros(16, 16).char()]
    for _ in range(3):
        edges = miner.episode(edges, lambda _: (0.0, [view]), lambda _: helps)
    assert bool(edges[0].any()) == helps


def test_the_judge_wants_a_fall_that_chance_does_not_explain():
    """Here a stand-in for the graphs is their loss on each batch."""
    judge = Judge(lambda losses, number: losses[number], 4, [5, 6, 7, 8])
    assert not judge.accepts([1, 7, 8, 9])  # one lucky batch
    assert not judge.accepts([6])  # turned down at once, with no look at the other batches
    assert judge.accepts([4, 5, 6, 7.5])
    assert not judge.accepts([4.5, 5.5, 6.5, 7.7])  # better than the start, but not than the best


def test_a_step_is_a_share_of_the_sums_deviation():
    interactions = Interactions(2, 288, 0.01)
    interactions.calibrate(torch.tensor([[30.0, -30.0], [-30.0, 30.0]]), 0.3)
    assert (int(interactions.unit), interactions.cuts(3)) == (9, [-19, 21])


def test_training_mines_edges_that_fire():
    run = train(tiny_recipe("cibcnn:every=5,start=0.3,batches=2", steps=30), "run")
    row = json.loads(run.metrics_file.read_text().splitlines()[-1])
    for layer in ("features.0.conv", "features.1.conv"):
        assert 0 < row[f"cibcnn/density/{layer}"] <= 0.1 and row[f"cibcnn/firing/{layer}"] > 0.1
        assert row[f"cibcnn/agreement/{layer}"] != row[f"cibcnn/plain_agreement/{layer}"]
