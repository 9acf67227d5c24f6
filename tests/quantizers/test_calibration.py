import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qcompile
from qcompile import QCompileError
from qcompile.api.freezing import freeze
from support import Lambda

X = torch.randn(12, 2, 4, 4, generator=torch.Generator().manual_seed(0)) * 20
LABELS = torch.arange(12)


def network(method="int8:layers=*"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
    return qcompile.prepare(model, torch.randn(2, 2, 4, 4), method)


def state_after(batches):
    net = network()
    qcompile.calibrate(net, batches)
    return net.state_dict()


@pytest.mark.parametrize("method", ["int8:layers=*", "qil:layers=*", "lqnet:layers=*"])
def test_ranges_from_the_example_alone_are_refused(method):
    net = network(method)
    with pytest.raises(QCompileError, match=r"layer '0' and 1 more has seen no data.*calibrate"):
        freeze(net)
    net.train()(X)
    restored = network(method)
    restored.load_state_dict(net.state_dict())
    assert (freeze(restored)(X.numpy()) == freeze(net)(X.numpy())).all()


@pytest.mark.parametrize("method", ["float", "xnor:layers=*", "dorefa:layers=*"])
def test_fixed_ranges_need_no_data(method):
    assert freeze(network(method)).output_shapes == ((2,),)


FORMS = {
    "tensor": X,
    "float64 array": X.double().numpy(),
    "pair": (X, LABELS),
    "dict": {"label": LABELS, "image": X},
    "list of pairs": [(X, LABELS)],
    "list of samples": list(X),
    "loader of pairs": DataLoader(TensorDataset(X, LABELS), 12),
    "loader of dicts": DataLoader([{"name": "a", "image": x} for x in X], 12),
    "data set": TensorDataset(X, LABELS),
    "an empty batch too": [X[:0], X],
}


@pytest.mark.parametrize("form", FORMS)
def test_data_is_taken_as_people_have_it(form):
    torch.testing.assert_close(state_after(FORMS[form]), state_after([X]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "data", [(X, X * 2), [(X, X * 2, LABELS)], [((X, X * 2), LABELS)], TensorDataset(X, X * 2)]
)
def test_several_inputs(data):
    model = Lambda(lambda m, a, b: a + m.conv(b), conv=nn.Conv2d(2, 2, 1))
    net = qcompile.prepare(model, (X[:1], X[:1]), "int8:layers=*")
    qcompile.calibrate(net, data)
    low, high = net.conv.input_quantizer.range.tolist()
    assert low < 1.9 * X.min() and high > 1.9 * X.max()


def test_a_sample_that_is_not_finite_does_not_spoil_the_ranges():
    damaged = torch.cat([X, X[:2]])
    damaged[12, 0, 0, 0], damaged[13, 1, 2, 3] = torch.nan, torch.inf
    with pytest.warns(UserWarning, match="left out 2 of 14 samples"):
        torch.testing.assert_close(state_after([damaged]), state_after([X]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "holds no samples"),
        (X[:0], "holds no samples"),
        ([X * torch.nan], "every sample holds NaN"),
        ([X, X.byte()], "must be floats, not torch.uint8"),
        ([(X,), (X[0, 0],)], r"samples of shape \(2, 4, 4\); the data holds \(4, 4\)"),
        ([X, X.movedim(1, -1)], r"fails on a batch of shape \(12, 4, 4, 2\)"),
        ([{"a": X, "b": X}], "cannot tell which of 'a', 'b'"),
        (["cat.jpg"], "tensors or arrays, not str"),
        (None, "not NoneType"),
    ],
)
def test_refused_data_leaves_no_mark(data, message):
    net = network()
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(QCompileError, match=message):
        qcompile.calibrate(net, data)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_the_unprepared_model_is_refused():
    with pytest.raises(QCompileError, match="prepare returned, not Linear"):
        qcompile.calibrate(nn.Linear(2, 2), [torch.ones(1, 2)])
