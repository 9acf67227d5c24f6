from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import qcompile
from qcompile.ir import Graph, ops
from qcompile.post_training.fidelity import ClassScores, compare
from qcompile.post_training.frontier import Frontier, Stash
from qcompile.post_training.layers import float_layers
from qcompile.post_training.options import CHOICES, Options
from qcompile.post_training.rounding import round_with_feedback
from qcompile.post_training.saliency import position_weights
from qcompile.post_training.search import Planner
from support import Lambda, assert_agree


def stashed(tensor):
    stash = Stash()
    stash.append(tensor[:, None, None])
    return stash


def test_pytorch_runs_a_graph_as_the_interpreter_does():
    def forward(m, x):
        x = functional.leaky_relu(m.conv(functional.pad(x, (0, 1, 2, 0), value=0.5)))
        pooled = functional.max_pool2d(x, 3, 2, 1) + functional.avg_pool2d(x, 3, 2, 1)
        x = torch.cat([pooled.sigmoid(), pooled[:, 1:3]], 1)
        x = functional.interpolate(x * x.mean((2, 3), keepdim=True), scale_factor=2)
        return x.flatten(1).softmax(1)[:, None, :, None], x

    x = torch.randn(3, 2, 7, 8)
    graph = qcompile.freeze(qcompile.prepare(Lambda(forward, conv=nn.Conv2d(2, 4, 2)), x, "float"))
    outputs = Frontier.at_inputs(graph, [[x.permute(0, 2, 3, 1)]]).outputs()
    assert_agree([stash[0].permute(0, 3, 1, 2) for stash in outputs], graph(x.numpy()))


def test_feedback_leaves_each_term_of_the_error_within_half_a_step():
    inputs = torch.randn(2, 1000, 200).cumsum(2)
    factor = torch.linalg.cholesky(inputs.mT @ inputs / 1000)
    weight = torch.randn(2, 5, 200) * 3
    integers = round_with_feedback(weight, factor, range(-127, 128)).round()
    terms = (weight - integers) @ factor
    assert (terms.abs() <= 0.501 * factor.diagonal(dim1=1, dim2=2)[:, None]).all()
    assert terms.norm() < 0.3 * ((weight - weight.round()) @ factor).norm()


@pytest.mark.parametrize("boldness", [0.1, 1, 20])
def test_a_few_unlabelled_samples_predict_the_accuracy_lost(boldness):
    scores = torch.randn(200_000, 20) * 7  # whose softmax is the labels' true distribution
    noisy = scores + torch.randn_like(scores) * 0.6
    truth = scores.softmax(1)
    lost = 100 * (truth.amax(1) - truth.gather(1, noisy.argmax(1, keepdim=True))[:, 0]).mean()
    model = qcompile.freeze(qcompile.prepare(nn.Linear(1, 20), torch.ones(1, 1), "float"))
    measure = ClassScores.fitted_to(model, stashed(scores[:100] * boldness))
    exact, rough = ([stashed(x[:40] * boldness)] for x in (scores, noisy))
    assert 0.7 * lost < compare(measure, exact, rough).drop < 2 * lost


def test_the_planner_comes_close_to_the_best_plan():
    random = np.random.default_rng(0)
    w, a = np.array(CHOICES).T
    ms = random.uniform(1, 3, (3, 1)) * np.where((w <= 4) & (a <= 6), 1, np.where(a > 8, 6, 2))
    sizes = random.uniform(10, 90, (3, 1)) * w
    drop = random.uniform(20, 200, (3, 1)) * (4.0**-w + 3 * 4.0**-a)
    planner = Planner(Options(list("abc"), ms, sizes, drop))
    every = np.array(list(product(range(len(CHOICES)), repeat=3)))
    _, all_bytes, all_drops, all_costs = planner.tables[:, range(3), every].sum(2)
    for most_drop, most_bytes in product((0.3, 1, 4), (np.inf, 800)):
        allowed = (all_drops <= most_drop) & (all_bytes <= most_bytes)
        found = planner.cheapest(most_drop, most_bytes)
        if allowed.any():
            assert found.drop <= most_drop and found.bytes <= most_bytes
            assert found.cost <= 1.1 * all_costs[allowed].min()
        else:
            assert found is None


def test_only_a_position_that_stands_out_weighs_more():
    x = ops.Input((4, 1, 20))()
    tokens = ops.Conv(np.ones((4, 1, 1, 4), np.float32))(x)
    for read, heaviest in ((ops.Resize((0,), (7,)), [7]), (ops.AdaptivePool((1, 1), True), [])):
        graph = Graph.of([x], [read(tokens)])
        samples = Frontier.at_inputs(graph, [[torch.randn(3, 1, 20, 4)]])
        weights = position_weights(float_layers(graph), samples).get(tokens, torch.ones(20))
        assert (weights > 1).nonzero().flatten().tolist() == heaviest
