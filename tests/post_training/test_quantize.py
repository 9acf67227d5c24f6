"""`qcompile.quantize`, judged against the float model on samples that it never saw."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qcompile
from qcompile import QCompileError, ir
from qcompile.post_training import frontier, trials
from support import Lambda, built, unsettle

RANDOM = torch.Generator().manual_seed(0)
X, UNSEEN = torch.randn(2, 60, 3, 8, 8, generator=RANDOM).cumsum(3).cumsum(4) / 4


def residual_net():
    def forward(m, x):
        x = m.bn(m.stem(x)).relu()
        x = (x + m.second(m.first(x).relu())).relu()
        x = m.project(nn.functional.hardswish(m.depthwise(nn.functional.max_pool2d(x, 2))))
        return m.fc(x.flatten(1))

    torch.manual_seed(0)
    layers = {
        "stem": nn.Conv2d(3, 16, 3, padding=1),
        "bn": nn.BatchNorm2d(16),
        "first": nn.Conv2d(16, 16, 3, padding=1),
        "second": nn.Conv2d(16, 16, 3, padding=1),
        "depthwise": nn.Conv2d(16, 16, 3, 2, 1, groups=16),
        "project": nn.Conv2d(16, 32, 1),
        "fc": nn.Linear(128, 10),
    }
    model = unsettle(Lambda(forward, **layers), X)
    model.fc.bias.data -= model(X).detach().mean(0)  # so that its answers vary
    return model


def error(graph, model, x=UNSEEN):
    expected = model(x).detach().numpy()
    return np.std(graph(x.numpy()) - expected) / np.std(expected - expected.mean(0))


def widths(graph):
    layers = ir.summarize(graph)["layers"]
    return " ".join(f"{x['weight_bits']}/{x['activation_bits']}" for x in layers)


def report(graph):
    return graph.metadata["quantization"]


def stored(graph, folder):
    ir.save(graph, folder)
    return (folder / "graph.json").read_bytes(), (folder / "graph.safetensors").read_bytes()


def test_four_bits_beat_plain_rounding_and_compile_exactly():
    model = residual_net()
    graph = qcompile.quantize(model, X, "4/6")
    assert widths(graph) == "8/8 4/6 4/6 8/8 4/6 8/8"
    plain = qcompile.prepare(model, X, ["int8:w=4,a=6", "int8:layers=stem/depthwise/fc"])
    qcompile.calibrate(plain, X)
    assert error(graph, model) < 0.8 * error(qcompile.freeze(plain), model)
    build = built(graph, UNSEEN[:2])
    assert "float" not in build.kernels
    assert build.module.manifest["weight_bytes"] == report(graph)["weight_bytes"]


def test_agreement_is_measured_on_every_fifth_sample():
    model = residual_net()
    with pytest.warns(UserWarning, match="expected to lose") as caught:
        graph = qcompile.quantize(model, X, "2/2")
    assert caught[-1].filename == __file__
    held_out = X[4::5]
    same = graph(held_out.numpy()).argmax(1) == model(held_out).argmax(1).numpy()
    assert report(graph)["agreement"] == pytest.approx(same.mean())
    assert (report(graph)["fitted_samples"], report(graph)["held_out_samples"]) == (48, 12)


def test_the_same_samples_give_the_same_bytes_in_any_form(tmp_path, monkeypatch):
    model, x = residual_net().train(), X[:20]
    before = {key: value.clone() for key, value in model.state_dict().items()}
    expected = stored(qcompile.quantize(model, x, "4/8"), tmp_path)
    labelled = TensorDataset(X, torch.zeros(len(X)))
    monkeypatch.setattr(frontier, "MOST_BYTES_IN_MEMORY", 0)
    for data in (labelled, DataLoader(labelled, 7), (b.numpy() for b in X.split(3)), list(X)):
        assert stored(qcompile.quantize(model, data, "4/8", samples=20), tmp_path) == expected
    assert model.training and all(torch.equal(model.state_dict()[k], before[k]) for k in before)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, 3, 2, 2, dilation=2, groups=2), (4, 9, 9)),
        (lambda: nn.Conv2d(4, 8, (1, 3), padding=(0, 1), groups=4), (4, 5, 6)),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), (4, 5, 5)),
        (lambda: nn.Conv1d(4, 5, 3, padding=1), (4, 12)),
        (lambda: nn.Linear(7, 1), (7,)),
    ],
)
def test_layers_of_every_shape(layer, shape):
    model, (x, unseen) = nn.Sequential(layer()), torch.randn(2, 50, *shape) + 2
    assert error(qcompile.quantize(model, x, "8/8"), model, unseen) < 0.04


def test_channels_that_are_dead_constant_or_of_very_different_sizes():
    model = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1, groups=6), nn.Conv2d(6, 4, 1))
    sizes = torch.tensor([300, 1, 0.01, 0, 1, 1]).view(-1, 1, 1)
    model[0].weight.data /= sizes[..., None].clamp(min=0.01)
    model[0].weight.data[5] = 0
    x, unseen = torch.randn(2, 40, 6, 6, 6) * sizes
    x[:, 4] = unseen[:, 4] = 5
    assert error(qcompile.quantize(model, x, "8/8"), model, unseen) < 0.08


def test_several_inputs_and_outputs_and_a_shared_layer():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = nn.Conv2d(3, 4, 3)

        def forward(self, a, b):
            return self.shared(a), self.shared(b * 50)

    model = Pair()
    graph = qcompile.quantize(model, [(X, X.flip(0))])
    outputs = zip(graph(UNSEEN.numpy(), UNSEEN.numpy()), model(UNSEEN, UNSEEN), strict=True)
    assert all(np.std(got - true.detach().numpy()) < 0.05 * true.std() for got, true in outputs)


def test_a_looser_budget_is_cheaper_and_each_is_kept():
    model = residual_net()
    tight, loose = (qcompile.quantize(model, X, max_drop=x, target="x86") for x in (0.1, 4))
    assert report(tight)["estimated_drop"] <= 0.1 < report(loose)["estimated_drop"] <= 4
    assert report(loose)["estimated_ms"] <= report(tight)["estimated_ms"]
    assert report(loose)["weight_bytes"] < report(tight)["weight_bytes"]
    assert error(tight, model) < error(loose, model)


@pytest.mark.filterwarnings("ignore:the quantized model is expected")
def test_a_refusal_names_a_budget_that_can_be_met():
    model = residual_net()
    with pytest.raises(QCompileError, match="does not fit in 100 bytes") as refusal:
        qcompile.quantize(model, X, max_bytes=100)
    least = int(re.search(r"--max-bytes (\d+)", str(refusal.value))[1])
    assert report(qcompile.quantize(model, X, max_bytes=least))["weight_bytes"] <= least

    with pytest.raises(QCompileError, match=r"no plan loses at most 0\.001 points") as refusal:
        qcompile.quantize(model, X, max_drop=0.001, max_bytes=least + 1500)
    drop = float(re.search(r"--max-drop ([\d.]+)", str(refusal.value))[1])
    graph = qcompile.quantize(model, X, max_drop=drop, max_bytes=least + 1500)
    assert report(graph)["estimated_drop"] <= drop


@pytest.mark.filterwarnings("ignore:the quantized model is expected")
def test_learned_rounding_helps(monkeypatch):
    monkeypatch.setitem(trials.EFFORTS, "thorough", trials.THOROUGH._replace(steps=60))
    model = residual_net()
    quick, thorough = (qcompile.quantize(model, X, "2/4", effort=x) for x in trials.EFFORTS)
    assert error(thorough, model) < error(quick, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": "4"}, "WEIGHTS/ACTIVATIONS"),
        ({"bits": "1/8"}, "each is 2 to 8"),
        ({"bits": "4/8", "max_drop": 1}, "not both"),
        ({"bits": "8/8", "max_bytes": 10}, "does not fit"),
        ({"max_drop": float("nan")}, "above 0"),
        ({"effort": "quik"}, "did you mean 'quick'"),
        ({"target": "z80"}, "unknown target"),
        ({"batches": X[:3]}, "at least 10 samples"),
        ({"batches": []}, "no batches"),
        ({"batches": X.byte()}, "must be floats"),
        ({"model": nn.ReLU()}, "no float convolution"),
        ({"model": "net.onnx"}, "import_onnx"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(QCompileError, match=message):
        qcompile.quantize(**{"model": residual_net(), "batches": X, **options})
