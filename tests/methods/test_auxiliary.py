import pytest
import torch
from torch.nn import functional

import qcompile
from qcompile import QCompileError, ir
from qcompile.methods import METHODS
from qcompile.methods.distill import Distill
from qcompile.models import cnn, resnet20
from qcompile.training import Loop, train
from support import method_spec, op_names, same_weights, tiny_recipe

SHAPE = (3, 8, 8)
pytestmark = pytest.mark.filterwarnings("ignore:.* will only act")


@pytest.fixture
def batch():
    return torch.randn(6, *SHAPE), torch.arange(6)


def loop_of(net):
    return Loop(net, torch.optim.SGD(net.parameters(), 0.1), steps=1, steps_per_epoch=1)


@pytest.mark.parametrize("extra", ["aux", "aux:kernel=3", "deep-supervision"])
def test_nothing_is_left_in_the_frozen_graph(batch, extra):
    model, x = resnet20(SHAPE, width=4), batch[0]
    plain, helped = (
        qcompile.freeze(qcompile.prepare(model, x, m)) for m in ("dorefa", ["dorefa", extra])
    )
    assert op_names(plain) == op_names(helped) and ir.summarize(plain) == ir.summarize(helped)
    assert (plain(x.numpy()) == helped(x.numpy())).all()


@pytest.mark.parametrize(
    ("model", "spec", "taps"),
    [
        (lambda: resnet20(SHAPE, width=4), "aux", 10),
        (lambda: resnet20(SHAPE, width=4, shortcuts=False), "aux", 19),
        (lambda: resnet20(SHAPE, width=4, shortcuts=False), "aux:taps=layer?.?", 10),
        (lambda: cnn(SHAPE, width=4), "aux", 3),
    ],
)
def test_the_auxiliary_loss_reaches_every_tapped_block_directly(batch, model, spec, taps):
    net = qcompile.prepare(model(), batch[0], ["dorefa", spec])
    aux, outputs = net.methods[1], net(batch[0])
    tapped = [tap.held[0] for tap in aux.trunk.taps]
    loss = aux.loss(loop_of(net), batch[0], outputs, batch[1])
    assert len(tapped) == taps
    assert all(g.any() for g in torch.autograd.grad(loss, tapped, retain_graph=True))
    loss.backward()
    assert all(adaptor[0].weight.grad.any() for adaptor in aux.trunk.adaptors)
    assert net.fc.weight.grad is None


@pytest.mark.parametrize("in_place", [False, True])
def test_a_tap_comes_before_the_relu_so_negative_units_get_a_gradient(batch, in_place):
    model = cnn(SHAPE, width=4)
    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.inplace = in_place
    net = qcompile.prepare(model, batch[0], ["float", "aux"])
    aux, outputs = net.methods[1], net(batch[0])
    tapped = [tap.held[0] for tap in aux.trunk.taps]
    gradients = torch.autograd.grad(aux.loss(loop_of(net), batch[0], outputs, batch[1]), tapped)
    assert all(gradient[x < 0].any() for gradient, x in zip(gradients, tapped, strict=True))


def test_shared_weights_get_the_mean_of_the_two_gradients(batch, monkeypatch):
    net = qcompile.prepare(cnn(SHAPE, width=4), batch[0], ["float", "aux"])

    def gradients():
        outputs = net(batch[0])
        loss = functional.cross_entropy(outputs, batch[1])
        loss = loss + net.methods[1].loss(loop_of(net), batch[0], outputs, batch[1])
        return torch.autograd.grad(loss, [net.stem.conv.weight, net.fc.weight])

    shared, own = gradients()
    for module in ("methods.auxiliary", "passes.training.taps"):
        monkeypatch.setattr(f"qcompile.{module}.scale_gradient", lambda x, factor: x)
    summed, unscaled = gradients()
    torch.testing.assert_close((shared, own), (summed / 2, unscaled))


@pytest.mark.parametrize("name", [n for n in METHODS if n != "aux"])
@pytest.mark.sweep
def test_aux_trains_a_step_with_every_method(name):
    run = train(tiny_recipe([method_spec(name), "aux"], steps=2), "run")
    state = torch.load(run.checkpoint_file)["net"]
    (bias,) = (v for k, v in state.items() if k.endswith("trunk.adaptors.0.1.bias"))
    assert bias.any()


def test_distillation_is_zero_only_at_the_teacher(batch):
    teacher = cnn(SHAPE, width=4).eval()

    def loss(student):
        net = qcompile.prepare(student, batch[0], ["float", Distill(teacher=teacher, features=1.0)])
        for tap in net.methods[1].tapped:
            tap.listens_in_eval = True
        assert len(list(net.parameters())) == len(list(student.parameters()))
        return net.methods[1].loss(loop_of(net), batch[0], net.eval()(batch[0]), batch[1]).item()

    assert loss(teacher) == pytest.approx(0, abs=1e-6) and loss(cnn(SHAPE, width=4)) > 1e-3


def test_bad_taps_and_teachers_are_named(batch):
    with pytest.raises(QCompileError, match="unknown module 'feature'; did you mean 'features'"):
        qcompile.prepare(cnn(SHAPE), batch[0], ["xnor", "aux:taps=feature"])
    with pytest.raises(QCompileError, match="nowhere"):
        train(tiny_recipe(["xnor", "distill:teacher=nowhere"], steps=1), "run")


def test_the_teacher_is_by_default_the_run_that_training_starts_from():
    train(tiny_recipe("float", steps=5), "teacher")
    for out, spec in (("named", "distill:teacher=teacher"), ("default", "distill")):
        train(tiny_recipe(["xnor", spec], steps=2, init="teacher"), out)
    assert same_weights("named", "default")
    with pytest.raises(QCompileError, match="give one with --init"):
        train(tiny_recipe(["xnor", "distill"], steps=1), "run")
