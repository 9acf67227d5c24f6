import json

import pytest
import torch
from torch import nn

import qcompile
from qcompile import QCompileError
from qcompile.data import load_data
from qcompile.ir import summarize
from qcompile.methods import METHODS
from qcompile.methods.multibit import DoReFa
from qcompile.models import birealnet18, cnn, resnet20
from qcompile.training import Loop, train
from support import built, frozen, method_spec, op_names, prepared, tiny_recipe


def widths(method, skip=None, model=None, shape=(4,)):
    model = model or nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    graph = qcompile.freeze(prepared(model, torch.randn(2, *shape), method, skip))
    return " ".join(
        f"w{x['weight_bits']}a{x['activation_bits']}" for x in summarize(graph)["layers"]
    )


@pytest.mark.parametrize("name", METHODS)
def test_every_method_learns_and_compiles(name):
    run = train(tiny_recipe(method_spec(name), steps=60), "run")
    assert run.record()["results"]["test"]["top1"] > 0.7
    x = load_data("digits").test.load(torch.arange(4).numpy())[0]
    for target in ("host", "arm"):
        built(run.graph(), x, target=target)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.sweep
def test_every_method_trains_in_mixed_precision(name):
    spec = method_spec(name) + ",features=1" * (name == "distill")
    runs = [train(tiny_recipe(spec, steps=8, precision=p), p) for p in ("float32", "bfloat16")]
    full, mixed = (json.loads(run.metrics_file.read_text())["loss"] for run in runs)
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.2)


def test_a_callers_autocast_does_not_change_the_graph():
    model, x = cnn((1, 8, 8), 10), torch.randn(2, 1, 8, 8)

    def calibrated_graph():
        net = qcompile.prepare(model, x, "qil")
        qcompile.calibrate(net, x)
        return qcompile.freeze(net)

    with torch.autocast("cpu", torch.bfloat16):
        inside = calibrated_graph()
    outside = calibrated_graph()
    assert (inside(x.numpy()) == outside(x.numpy())).all()


def test_layers_are_chosen_by_glob():
    assert widths("xnor") == "w32a32 w1a1 w1a1 w32a32"
    assert widths("xnor", skip=["[01]"]) == "w32a32 w32a32 w1a1 w1a1"
    assert widths(["xnor", "int8:layers=@outer"]) == "w8a8 w1a1 w1a1 w8a8"
    assert widths(["twn", "dorefa:w=3,a=4,layers=0/2"]) == "w3a4 w2a32 w3a4 w32a32"
    assert widths(["bwn", DoReFa(w=32, a=2)]) == "w32a32 w1a2 w1a2 w32a32"
    assert widths("int8:layers=*", skip=["3"]) == "w8a8 w8a8 w8a8 w32a32"
    assert widths(["pmf", "int8"]) == "w1a8 w1a8 w1a8 w1a8"


def test_a_model_may_name_its_float_layers():
    model, shape = birealnet18((3, 8, 8), 2, width=2), (3, 8, 8)
    assert widths("bireal", None, model, shape).count("w32") == 5
    assert widths("bireal", ["stem", "*.shortcut.*", "fc"], model, shape).count("w32") == 5


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (["xnor", "twn"], "methods xnor and twn both claim the weight of '1'"),
        (["admm:layers=1", "admm:layers=2"], "both claim the optimizer's step"),
        (["xnor", "int8"], "int8 has no layer to quantize: each is claimed by xnor"),
        ("xnr", "unknown method 'xnr'; did you mean 'xnor'"),
        ("xnor:layer=1", "unknown xnor option 'layer'; did you mean 'layers'"),
        ("xnor:layers=conv", "unknown layer 'conv'"),
        ("dorefa:w=two", "w=two: input should be a valid integer"),
        ("dorefa:w=9", "choose 1 to 8 bits"),
        ("groupnet:branches=0", "branches=0: input should be greater"),
        ("pmf:levels=-1,1", "write a list as a/b"),
        ("pmf:levels=1/1", "not distinct"),
    ],
)
def test_bad_methods_are_refused(method, message):
    with pytest.raises(QCompileError, match=message):
        widths(method)


def test_calibration_needs_no_training():
    model, x = cnn((1, 8, 8)).eval(), torch.randn(64, 1, 8, 8) * 20
    net = qcompile.prepare(model, torch.zeros(1, 1, 8, 8), "int8:layers=*")
    qcompile.calibrate(net, [x])
    expected = model(x).detach()
    assert (
        torch.tensor(qcompile.freeze(net)(x.numpy())) - expected
    ).abs().max() < 0.03 * expected.abs().max()
    assert all(
        torch.equal(net.state_dict()[key], value) for key, value in model.state_dict().items()
    )


def test_zero_epochs_calibrate_a_trained_run():
    trained = train(tiny_recipe("float", steps=60), "float")
    calibrated = train(tiny_recipe("int8:layers=*", steps=0, init="float"), "int8")
    scores = [run.record()["results"]["test"]["top1"] for run in (trained, calibrated)]
    assert scores[1] == pytest.approx(scores[0], abs=0.01) and scores[0] > 0.9


def test_groupnet_has_gated_branches_that_differ():
    x = torch.randn(2, 3, 8, 8)
    net = prepared(resnet20((3, 8, 8), width=2), x, "groupnet:branches=3", skip=None)
    assert op_names(frozen(net, x)).count("conv") == 2 + 3 * 20
    assert sum("logit" in name for name, _ in net.named_parameters()) == 3 * 8
    block = net.get_submodule("layer1.0")
    assert not torch.equal(block.conv1.weight, block.conv1_1.weight)


def test_reactnet_shifts_signs_and_replaces_relus():
    x = torch.randn(2, 3, 8, 8)
    net = qcompile.prepare(resnet20((3, 8, 8), width=2), x, "reactnet")
    net(x).sum().backward()
    learned = [
        p for name, p in net.named_parameters() if name.endswith(("threshold", "knee", "slope"))
    ]
    assert len(learned) == 20 + 2 * 18 and all(p.grad is not None for p in learned)
    assert op_names(frozen(net, x)).count("clip") == 1


def test_each_of_reactnets_stages_has_a_whole_schedule(monkeypatch):
    seen, advance = [], Loop.advance

    def watched(loop, *batch):
        loss = advance(loop, *batch)
        layer = loop.net.get_submodule("features.0.conv")
        seen.append((loop.optimizer.param_groups[0]["lr"], layer.weight_quantizer.suspended))
        return loss

    monkeypatch.setattr(Loop, "advance", watched)
    train(tiny_recipe("reactnet:first_stage=0.5", steps=4), "run")
    assert seen == [(0.01, True), (0.005, True), (0.01, False), (0.005, False)]
