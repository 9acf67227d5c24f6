"""The prepared network is the user's model, and the frozen graph is the network."""

import copy
import io
import os
import random
from collections import Counter

import numpy as np
import odd_models as odd
import pytest
import torch
from torch import nn
from torch.nn import functional

import qcompile
from qcompile import QCompileError, freeze
from qcompile.ir import ops, summarize
from qcompile.models import cnn
from support import Lambda, assert_agree

SHAPE = (odd.CHANNELS, 5, 4)
X = torch.randn(3, *SHAPE, generator=torch.Generator().manual_seed(0))


def conv():
    return odd.layer(4)


def weight_bits(net):
    return [layer["weight_bits"] for layer in summarize(freeze(net))["layers"]]


@pytest.mark.parametrize("name", [*odd.FAITHFUL, *odd.KEPT_WHOLE])
def test_an_odd_model_trains_and_freezes_as_itself(name):
    model = nn.Sequential((odd.FAITHFUL | odd.KEPT_WHOLE)[name](4))
    net = qcompile.prepare(model, X[:2], "float")
    assert net.state_dict().keys() == model.state_dict().keys()
    assert bool(net.meta["obstacles"]) == (name in odd.KEPT_WHOLE)
    odd.assert_behaves_alike(model, net, SHAPE)


@pytest.mark.parametrize("name", odd.FAITHFUL)
def test_an_odd_model_is_still_itself_at_8_bits(name):
    model = nn.Sequential(conv(), odd.FAITHFUL[name](4))
    net = qcompile.prepare(model, X[:2], "int8:a=32,layers=*")
    steps = []
    for module in (net, model):
        odd.seed(1)
        steps.append(odd.take_step(module, X)[:2])
    for ours, theirs in zip(*map(odd.tensors_in, steps), strict=True):
        assert (ours - theirs).norm() < 0.1 * theirs.norm()
    assert set(weight_bits(net)) == {8}
    assert_agree(freeze(net)(X.numpy()), model.eval()(X), 0.05)


@pytest.mark.parametrize("name", odd.KEPT_WHOLE)
def test_a_layer_out_of_reach_is_refused_or_skipped(name):
    model = nn.Sequential(conv(), odd.KEPT_WHOLE[name](4))
    with pytest.raises(QCompileError, match=r"layer '1.*' cannot be quantized(.|\n)*in module '1'"):
        qcompile.prepare(model, X, "bwn", skip=[])
    assert weight_bits(qcompile.prepare(model, X, "bwn", skip=["1"])) == [1, 32]


@pytest.mark.parametrize("name", odd.REFUSED)
def test_what_no_graph_can_compute_is_refused_by_module(name):
    with pytest.raises(QCompileError, match="in module '1'"):
        qcompile.prepare(nn.Sequential(conv(), odd.REFUSED[name](4)), X, "float")


def test_random_odd_models_match_or_are_refused():
    """QCOMPILE_ODD_MODELS=20000 makes a long run of it."""
    count = int(os.environ.get("QCOMPILE_ODD_MODELS", 60))
    outcomes = Counter(map(odd.outcome_of, range(count)))
    print(dict(outcomes))
    assert outcomes["matched"] > 0.8 * count


@pytest.mark.parametrize("rank", [2, 4])
def test_lazy_modules(rank):
    model, x = (
        nn.Sequential(odd.lazy(rank), nn.ReLU(), odd.layer(rank)),
        X if rank == 4 else X[..., 0, 0],
    )
    net = qcompile.prepare(model, x, "bwn", skip=[])
    assert weight_bits(net) == [1, 1]
    assert model[0].has_uninitialized_params()


def test_modes_set_by_hand_are_kept():
    model = nn.Sequential(odd.block(4), odd.FAITHFUL["noise in training"](4), odd.block(4))
    model[0].eval(), model[1].eval()
    net = qcompile.prepare(model, X, "float")
    assert_agree(net(X), model(X))
    torch.testing.assert_close(net.state_dict(), model.state_dict())
    assert not torch.equal(net.train()(X), net(X))


def test_quantizers_learn_in_a_part_that_stays_in_eval_mode():
    class FrozenBackbone(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    net = qcompile.prepare(FrozenBackbone(odd.block(4), conv()), X, "int8:layers=*").train()
    net(X)
    assert not net.get_submodule("0.1").running_mean.any()
    assert weight_bits(net) == [8, 8]


def test_an_auxiliary_head_trains_and_is_not_shipped():
    def forward(m, x):
        hidden = m.first(x).relu()
        main = m.second(hidden + torch.randn_like(hidden) / 100 if m.training else hidden)
        return odd.Pair(main, m.head(hidden)) if m.training else main

    net = qcompile.prepare(Lambda(forward, first=conv(), second=conv(), head=conv()), X, "xnor", [])
    net.second.input_quantizer.register_forward_hook(lambda *call: signs.append(call[2].values))
    signs = []
    net(X).extra.sum().backward()
    assert net.head.weight.grad.any() and weight_bits(net) == [1, 1]
    assert all(abs(values.mean()) < 0.5 for values in signs)


def test_a_relu_that_cannot_be_bypassed_is_refused_before_signs():
    rectifier = Lambda(lambda m, x: x.relu() * (random.random() + 1 if m.training else 1))
    with pytest.raises(QCompileError, match=r"every sign that layer '2' takes(.|\n)*module '1'"):
        qcompile.prepare(nn.Sequential(conv(), rectifier, conv()), X, "xnor", [])


def test_hooks_keep_firing_and_attributes_stay_readable():
    seen = []
    model = Lambda(lambda m, x: odd.stashes_features(m, m.body(x), x), body=odd.block(4))
    model.classes = 7
    for module in (model, model.body, model.body[0], model.body[2]):
        module.register_forward_hook(lambda module, inputs, output: seen.append(output))
    net = qcompile.prepare(model, X, "bwn", skip=[])
    seen.clear()
    output = net(X)
    assert len(seen) == 4 and seen[-1] is output and torch.equal(net.features, seen[-2])
    assert net.classes == 7 and isinstance(net.body[1], nn.BatchNorm2d)


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda net: net.get_submodule("0").register_forward_hook(odd.doubles),
        lambda net: net.get_submodule("1").register_forward_hook(odd.doubles),
        lambda net: net.register_forward_hook(odd.doubles),
        lambda net: net.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255),
    ],
)
def test_hooks_added_after_prepare_are_frozen(add_hook):
    net = qcompile.prepare(odd.block(4), X, "bwn", skip=[]).eval()
    before = net(X)
    add_hook(net)
    assert not torch.allclose(net(X), before)
    assert_agree(freeze(net)(X.numpy()), net(X))


def test_a_function_bound_to_the_original_model_is_refused():
    model = nn.Sequential(conv())
    original = model[0].forward
    model[0].forward = lambda x: original(x).relu()
    with pytest.raises(QCompileError, match=r"gradient of 0\.\w+ differs(.|\n)*in module '0'"):
        qcompile.prepare(model, X, "float")


class Softsign(nn.Module):
    """Its forward has an op that has no converter."""

    def __init__(self, error=0.0):
        super().__init__()
        self.error = error

    def forward(self, x):
        return torch.special.expit(torch.erfinv(torch.zeros_like(x) * x) + x)

    def freeze(self, x):
        return ops.Affine(1, self.error)(ops.Sigmoid()(x.node))


@pytest.mark.parametrize(
    "place",
    [
        lambda own: own,
        lambda own: nn.Sequential(conv(), nn.Sequential(own)),
        lambda own: Lambda(lambda m, x: m.own(x) * (random.random() if m.training else 1), own=own),
    ],
)
def test_a_freeze_method_is_honoured_and_checked_wherever_it_stands(place):
    model = place(Softsign()).eval()
    assert_agree(freeze(qcompile.prepare(model, X, "float"))(X.numpy()), model(X))
    with pytest.raises(QCompileError, match="the frozen graph disagrees"):
        qcompile.prepare(place(Softsign(error=0.01)), X, "float")


def test_weights_that_are_not_finite_are_refused():
    net = qcompile.prepare(nn.Sequential(conv(), conv()), X, "float")
    net.get_submodule("1").weight.data[0, 0, 0, 0] = torch.nan
    with pytest.raises(QCompileError, match="not finite\n  in module '1'"):
        freeze(net)


def test_prepare_and_freeze_leave_no_mark():
    names = ("block", "dropout", "assigned weights", "running average", "Python's random numbers")
    model = nn.Sequential(*((odd.FAITHFUL | odd.KEPT_WHOLE)[name](4) for name in names))
    state = copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
    net = qcompile.prepare(model, X, "float")
    freeze(net)
    assert generators == (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[2],
    )
    for module in (model, net):
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
        assert all(not vars(p) and p.grad is None for p in module.parameters())
        assert all(part.training for part in module.modules())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_callers_grad_mode_does_not_matter(context):
    model = nn.Sequential(odd.FAITHFUL["frozen by no_grad"](4), odd.block(4))
    with context():
        net = qcompile.prepare(model, X, "float")
        freeze(net)
    odd.assert_behaves_alike(model, net, SHAPE)


def test_a_prepared_network_can_be_prepared_again():
    net = qcompile.prepare(nn.Sequential(odd.block(4), conv()), X, "float")
    assert weight_bits(qcompile.prepare(net, X, "bwn", skip=["1"])) == [1, 32]


class Picklable(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = cnn(SHAPE, 3, width=4), torch.tensor(2.0)

    def forward(self, x):
        x = functional.max_pool2d(odd.Reverse.apply(x, 1.0), 1) * self.scale
        return self.body(functional.max_pool2d(x, 1) if self.training else x).view(len(x), -1)


@pytest.mark.parametrize("method", ["int8", "admm"])
def test_a_network_saved_whole_loads_trains_and_freezes(method):
    net, file = qcompile.prepare(Picklable(), X, method), io.BytesIO()
    net.has_loop = True
    odd.take_step(net, X)
    torch.save(net, file)
    for duplicate in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        copy.deepcopy(net),
    ):
        assert (freeze(duplicate)(X.numpy()) == freeze(net)(X.numpy())).all()
        odd.take_step(duplicate, X)
        assert not torch.equal(duplicate.body.fc.weight, net.body.fc.weight)


def test_parameters_keep_the_order_that_stored_optimizers_have():
    children = {"unused": conv(), "last": conv(), "own": odd.layer(4, odd.clamps_its_weights)}
    model = Lambda(lambda m, x: m.last(m.own(m.first(x))), **children, first=conv())
    for method in ("float", "bwn"):
        net = qcompile.prepare(model, X, method)
        names = [name for name, _ in net.named_parameters() if name.endswith("weight")]
        assert names == ["first.weight", "last.weight", "own.weight", "unused.weight"]
        assert net.idle_parameters() == set(net.unused.parameters())


def test_state_of_version_1_loads():
    """It had the graph's constants and tensor attributes, and no parameter that went unused."""
    model = Lambda(lambda m, x: m.layer(x) * m.scale, layer=conv(), unused=conv())
    model.scale = torch.tensor(2.0)
    net = qcompile.prepare(model, X, "float")
    stored = {f"layer.{name}": x + 1 for name, x in model.layer.state_dict().items()}
    net.load_state_dict(stored | {"scale": model.scale, "_tensor_constant0": torch.ones(1)})
    assert torch.equal(net.layer.weight, stored["layer.weight"])
    with pytest.raises(RuntimeError, match=r"Missing key.*layer.bias"):
        net.load_state_dict({"layer.weight": stored["layer.weight"]})
