"""`qcompile quantize`, and the commands that take its run."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qcompile
from qcompile.api.runs import Run
from qcompile.data import load_data
from qcompile.training import train
from support import Lambda, image_folders, tiny_recipe, voc_folder

X = load_data("digits").test.load(np.arange(40))[0] * 3 - 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(tiny_recipe("float", steps=80), folder / "float")
    return folder / "float"


def quantized(cli, *arguments):
    cli("quantize", *arguments, "--json")
    return json.loads(cli.output.out)


def test_the_default_keeps_the_accuracy_and_its_run_serves_every_command(cli, trained):
    figures = quantized(cli, trained, "--data", "digits")
    assert figures["float test"]["top1"] - figures["test"]["top1"] <= 0.01
    assert figures["weight_bytes"] < figures["float_weight_bytes"] / 3
    assert "agreement with the float model" in cli.output.err and figures["curve"]
    run = figures["run"]
    cli("build", "--out", "build")
    cli("eval", "build", "--data", "digits", "--json")
    assert json.loads(cli.output.out)["top1"] == figures["test"]["top1"]
    cli("inspect", run, "--json")
    layers = json.loads(cli.output.out)["layers"]
    widths = {x["name"]: f"{x['weight_bits']}/{x['activation_bits']}" for x in layers}
    assert json.loads(Path(run, "plan.json").read_text())["layers"] == widths
    for format in ("onnx", "qonnx"):
        cli("export", run, "--format", format, "--out", f"{format}.onnx")
    cli("report", run, "--out", "report.html")
    assert "Accuracy against time" in Path("report.html").read_text()


def test_training_continues_from_exactly_the_quantized_model(cli, trained):
    cli("quantize", trained, "--data", "digits", "--bits", "2/3", "--out", "first")
    cli("train", "--init", "first", "--epochs", 0, "--out", "second")
    assert "warning" not in cli.output.err
    first, second = (Run(Path(name)).graph()(X) for name in ("first", "second"))
    assert np.median(np.abs(first - second).max(1)) < 1e-3
    cli("train", "--init", "first", "--set", "steps=10", "--out", "third")
    cli("train", "--init", "third", "--epochs", 0, "--out", "fourth")
    assert (Run(Path("third")).graph()(X) == Run(Path("fourth")).graph()(X)).all()


ENCODER = """
from torch import nn

def make():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 8), block, nn.Flatten(), nn.Linear(64, 10))
"""


@pytest.mark.parametrize("model", ["vit:width=16,depth=1", "encoder.py:make"])
def test_training_continues_from_a_quantized_transformer(cli, model):
    Path("encoder.py").write_text(ENCODER)
    cli("train", "--model", model, "--method", "float", "--set", "steps=30", "--out", "float")
    cli("quantize", model, "--init", "float", "--data", "digits", "--bits", "3/4", "--out", "first")
    cli("train", "--model", model, "--init", "first", "--epochs", 0, "--out", "second")
    first, second = (Run(Path(name)).graph()(X) for name in ("first", "second"))
    assert np.median(np.abs(first - second).max(1)) < 1e-3


def test_an_edited_plan_sets_the_widths_for_training(cli, trained):
    layers = {"stem.conv": "32/32", "features.0.conv": "3/32", "features.1.conv": "2/5"}
    Path("plan.json").write_text(json.dumps({"version": 1, "layers": layers}))
    command = "train", "--init", trained, "--method", "lsq:plan=plan.json", "--epochs", 0
    cli(*command, fails="has no layer 'fc'")
    Path("plan.json").write_text(json.dumps({"version": 1, "layers": layers | {"fc": "8/8"}}))
    cli(*command, "--out", "run")
    cli("inspect", "run", "--json")
    found = [(x["weight_bits"], x["activation_bits"]) for x in json.loads(cli.output.out)["layers"]]
    assert found == [(32, 32), (3, 32), (2, 5), (8, 8)]


def test_a_run_its_onnx_file_and_its_weights_give_the_same_model(cli, trained):
    np.save("x.npy", X)
    cli("export", trained, "--out", "float.onnx")
    weights = "cnn:width=8", "--init", trained / "weights.safetensors"
    runs = [
        quantized(cli, *model, "--data", "x.npy", "--bits", "8/8")["run"]
        for model in ([trained], ["float.onnx"], weights)
    ]
    expected = Run(trained).graph()(X)
    for run in runs:
        assert np.std(Run(Path(run)).graph()(X) - expected) < 0.03 * expected.std()
    cli("train", "--init", runs[1], fails="not made from a float PyTorch model")


def test_photos_need_no_labels_but_do_need_their_preprocessing(cli, trained):
    image_folders("photos", side=20, splits=("holiday",))
    assert quantized(cli, trained, "--data", "photos", "--bits", "8/8")["held_out_samples"] == 2
    model = "cnn:width=8", "--init", trained / "weights.safetensors", "--data", "photos"
    cli("quantize", *model, fails="--input-shape")
    cli("quantize", *model, "--input-shape", "1x8x8", fails="give --mean and --std")


def test_a_detector(cli):
    voc_folder("voc", count=10)
    model = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 6, 3, padding=1))
    model = Lambda(lambda m, x: m.body(x).split([2, 4], 1), body=model)
    graph = qcompile.freeze(qcompile.prepare(model, torch.randn(2, 3, 32, 32), "float"))
    detector = {"classes": 2, "strides": [8], "sizes": [[[9, 9]]]}
    qcompile.export(replace(graph, metadata={"detector": detector}), "net.onnx")
    options = "--data", "voc", "--bits", "8/8", "--mean", 0.5, "--std", 0.5
    figures = quantized(cli, "net.onnx", *options)
    assert "detections" in figures["agreement_is"] and figures["agreement"] > 0.9
    assert "ap50" in figures["test"]


def test_nothing_is_overwritten_or_left_behind_by_a_refusal(cli, trained):
    shutil.copytree(trained, "float")
    cli("quantize", "float", "--data", "digits", "--out", "float", fails="already exists")
    cli("quantize", "float", "--data", "digits", "--max-bytes", 9, "--out", "out", fails="nearest")
    np.save("x.npy", X[:, :, :4])
    cli("quantize", "float", "--data", "x.npy", "--out", "out", fails="the model takes N of")
    state = load_file("float/weights.safetensors") | {"stem.conv.weight": torch.zeros(1)}
    save_file(state, "w.safetensors")
    model = "cnn:width=8", "--init", "w.safetensors"
    cli("quantize", *model, "--data", "digits", fails="no weights that fit stem.conv.weight")
    assert not Path("out").exists() and not Path("runs").exists()


def test_a_run_cannot_make_train_run_code_that_the_user_did_not_name(cli, trained):
    shutil.copytree(trained, "foreign")
    Path("factory.py").write_text("import os; os.mkdir('ran')")
    run = Run(Path("foreign"))
    record = run.record()
    for key, spec in (("model", "factory.py:make"), ("method", ["factory.py:Make"])):
        run.write_record(record | {"recipe": record["recipe"] | {key: spec}})
        cli("train", "--init", "foreign", fails=f"if you trust it, add --{key} factory.py")
    assert not Path("ran").exists()


def test_a_stored_run_still_reports_and_trains_on(cli):
    stored = Path(__file__).with_name("stored_run")  # as the format was first written; never edit
    cli("report", stored, "--out", "report.html")
    cli("train", "--init", stored, "--epochs", 0, "--out", "next")
    first, second = (Run(folder).graph()(X) for folder in (stored, Path("next")))
    assert np.median(np.abs(first - second).max(1)) < 1e-3
