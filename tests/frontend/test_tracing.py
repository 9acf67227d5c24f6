import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import qcompile
from qcompile import QCompileError
from qcompile.ir import summarize
from qcompile.models import cnn
from support import Lambda, assert_agree, compiled, frozen, op_names, prepared, unsettle

X = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def conv(inputs=3, outputs=3):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def faithful(model, *inputs):
    net = qcompile.prepare(model, inputs, "float")
    graph = frozen(net, *inputs)
    assert_agree(net(*inputs), model.eval()(*(x.clone() for x in inputs)))
    return graph


def test_prepare_leaves_the_model_and_the_example_untouched():
    model, x = cnn((3, 6, 6)), X.clone()
    before, text = copy.deepcopy(model.state_dict()), str(model)
    net = qcompile.prepare(model, x, "xnor")
    net(x).sum().backward()
    torch.optim.SGD(net.parameters(), 1).step()
    assert str(model) == text and model.training and net.training and torch.equal(x, X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_frozen_graph_is_not_changed_by_more_training():
    net = qcompile.prepare(cnn((3, 6, 6)), X, "float")
    graph = qcompile.freeze(net)
    before = graph(X.numpy())
    assert net.training
    net(X).sum().backward()
    torch.optim.SGD(net.parameters(), 1).step()
    assert (graph(X.numpy()) == before).all()


def test_a_copy_of_the_network_keeps_its_methods():
    net = copy.deepcopy(qcompile.prepare(cnn((3, 6, 6)), X, "admm").eval())
    assert net.methods[0].claimed["features.0.conv"] is net.get_submodule("features.0.conv")
    frozen(net, X)


@pytest.mark.parametrize("method", ["float", "xnor"])
def test_one_conv_called_twice(method):
    model = Lambda(lambda m, x, y: m.conv(x) + m.bn(m.conv(y)), conv=conv(), bn=nn.BatchNorm2d(3))
    inputs = X, X.flip(0)
    compiled(unsettle(qcompile.prepare(model, inputs, method, []), *inputs), *inputs)


def discards_the_result(m, x):
    x = m.conv(x)
    x.mul_(3)
    return x


def adds_through_another_name(m, x):
    out = alias = m.conv(x)
    out += x
    return alias


def reads_before_and_after(m, x):
    y = m.conv(x)
    before = y * 2
    m.relu(y)
    return before + y


def writes_to_its_input(m, x):
    torch.relu_(x)
    functional.hardtanh(x, inplace=True)
    return m.conv(x)


@pytest.mark.parametrize(
    "forward",
    [discards_the_result, adds_through_another_name, reads_before_and_after, writes_to_its_input],
)
def test_in_place_ops_are_kept(forward):
    faithful(Lambda(forward, conv=conv(), relu=nn.ReLU(inplace=True)), X)


@pytest.mark.parametrize("traced_in_training", [True, False])
def test_functional_dropout_follows_the_mode(traced_in_training):
    model = Lambda(lambda m, x: functional.dropout(m.conv(x), training=m.training), conv=conv())
    net = qcompile.prepare(model.train(traced_in_training), X, "float")
    assert (net.train()(X) == 0).any() and (net.eval()(X) != 0).all()
    frozen(net, X)


def test_the_example_settles_branches_on_shapes():
    def forward(m, x):
        if x.size(1) != 3 or x.dim() != 4 or len(x.shape) < 2:
            raise ValueError
        batch, channels, height, width = x.shape
        assert batch > 0 and x.shape[2:] == (6, 6)
        x = functional.avg_pool2d(x, min(height, width) // 2)
        return x.view(batch, channels * 4), x.reshape(x.size()[0], -1)

    assert faithful(Lambda(forward), X)(X[:1].numpy())[0].shape == (1, 12)


def branches_on_values(m, x):
    return x if x.sum() > 0 else -x


def reads_a_value(m, x):
    return x * x.max().item()


def uses_an_unknown_op(m, x):
    return torch.erfinv(x)


def mixes_samples(m, x):
    return x - x.mean(0, keepdim=True)


def writes_through_a_view(m, x):
    return x[:, :1].zero_() + x


def assigns_to_a_slice(m, x):
    x[:, 0] = 1


def fixes_the_batch(m, x):
    return x.view(4, 108)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (branches_on_values, "depend on a tensor's values"),
        (reads_a_value, "depend on a tensor's values"),
        (uses_an_unknown_op, "the op erfinv is not supported"),
        (mixes_samples, "across the batch"),
        (writes_through_a_view, "in-place|in place"),
        (assigns_to_a_slice, "assigning to part of a tensor"),
        (fixes_the_batch, "fails on a batch of 2"),
    ],
)
def test_refusals_name_the_module_and_the_line(forward, message):
    model = nn.Sequential(conv(), nn.Sequential(Lambda(forward)))
    with pytest.raises(QCompileError, match=message) as refusal:
        qcompile.prepare(model, X, "float")
    assert f"in module '1.0', {__file__}:{forward.__code__.co_firstlineno + 1}:" in str(
        refusal.value
    )


def test_a_wrong_example_names_the_layer():
    with pytest.raises(QCompileError, match=r"input \(4, 3, 6, 6\) fails(.|\n)*in module '1'"):
        qcompile.prepare(nn.Sequential(conv(), conv(5)), X, "float")


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x.relu(),
        lambda x: functional.max_pool2d(functional.relu6(x), 1),
        lambda x: functional.dropout(x.clamp(min=0), 0.0).flatten(1).view(-1, 3, 6, 6),
        lambda x: torch.cat([x[:, :1].relu(), x[:, 1:].relu()], 1),
        lambda x: x.relu() * x.mean((2, 3), keepdim=True).sigmoid(),
        lambda x: (x.relu() + x.relu()).relu(),
    ],
)
def test_a_relu_does_not_blind_binary_inputs(between):
    model = Lambda(lambda m, x: m.second(between(m.first(x))), first=conv(), second=conv())
    net = qcompile.prepare(model, X, "xnor", skip=["first"])
    signs = []
    net.second.input_quantizer.register_forward_hook(lambda *call: signs.append(call[2].values))
    net(X)
    assert (signs[0].mean((0, 2, 3)).abs() < 0.8).all()


def test_a_relu_stays_for_its_other_readers():
    model = Lambda(lambda m, x: (m.conv(y := x.relu()), y), conv=conv())
    assert torch.equal(prepared(model, X)(X)[1], X.relu())
    assert "clip" not in op_names(qcompile.freeze(prepared(nn.Sequential(nn.ReLU(), conv()), X)))
    assert "clip" in op_names(qcompile.freeze(prepared(nn.Sequential(nn.ReLU(), conv()), X, "bwn")))


class SameConv(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(
            functional.pad(x, (0, 1, 0, 1)), self.weight, self.bias, self.stride
        )


class NormAndActivate(nn.BatchNorm2d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var, self.weight, self.bias
        return functional.batch_norm(x, *statistics, bool(self.training), self.momentum).relu()


def test_subclassed_layers_are_quantized_and_still_train():
    net = qcompile.prepare(nn.Sequential(SameConv(3, 4, 3, 2), NormAndActivate(4)), X, "xnor", [])
    net(X)
    assert net.state_dict()["1.running_mean"].any()
    (layer,) = summarize(frozen(net, X))["layers"]
    assert (layer["name"], layer["weight_bits"]) == ("0", 1)
