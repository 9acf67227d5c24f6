import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from qcompile import QCompileError
from qcompile.models import MODELS, cnn
from qcompile.training import train
from qcompile.training.networks import load_network
from support import image_folders, tiny_recipe

START = ("train", "--model", "cnn:width=8", "--method", "float", "--epochs", 0, "--out", "run")


@pytest.fixture
def state():
    return cnn((1, 8, 8), 10, width=8).state_dict()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.safetensors", save_file),
        ("w.pt", torch.save),
        ("w.pth", lambda state, path: torch.save({"state_dict": state, "epoch": 3}, path)),
        ("w.pt", lambda state, path: torch.save({f"module.{k}": state[k] for k in state}, path)),
    ],
)
def test_weights_from_a_file(cli, state, name, save):
    save(state, name)
    cli(*START, "--init", name)
    assert "warning" not in cli.output.err
    assert torch.equal(load_file("run/weights.safetensors")["fc.weight"], state["fc.weight"])


def test_keys_that_do_not_match_are_named(cli, state):
    state |= {"fc.bias": torch.zeros(3), "extra.weight": state.pop("stem.bn.bias")}
    save_file(state, "w.safetensors")
    cli(*START, "--init", "w.safetensors")
    for line in ("fc.bias (3,) for (10,)", "missing from it: stem.bn.bias", "model: extra.weight"):
        assert line in cli.output.err


def test_useless_or_unsafe_files_are_refused(cli):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"other": torch.zeros(1)}, "other.pt")
    torch.save(Payload(), "code.pt")
    cli(*START, "--init", "other.pt", fails="no weights of other.pt fit the model")
    cli(*START, "--init", "code.pt", fails="is not a state dict")
    cli(*START, "--init", "absent.pt", fails="cannot read weights from absent.pt")
    assert not Path("ran").exists() and not Path("run").exists()


def test_a_run_hands_on_its_quantizers_too():
    first = train(tiny_recipe("qil", steps=20), "first")
    second = train(tiny_recipe("qil", steps=0, init="first", seed=1), "second")
    x = torch.randn(9, 1, 8, 8).numpy()
    assert (first.graph()(x) == second.graph()(x)).all()


def test_a_hub_name_brings_its_preprocessing(cli, state, monkeypatch):
    save_file(state, "model.safetensors")
    trained = {"mean": [0.25], "std": [0.5], "crop_pct": 1.0, "input_size": [1, 8, 8]}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": trained}))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: file)
    cli(*START, "--init", "owner/model.tag")
    preprocess = json.loads(Path("run/run.json").read_text())["preprocess"]
    assert (preprocess["mean"], preprocess["std"]) == ([0.25], [0.5])


@pytest.fixture
def parent():
    """A run that tells dark, grey and light apart."""
    data = image_folders("d", ("dark", "grey", "light"), side=8)
    run = train(tiny_recipe("float", data=data, steps=40, augment=[]), "parent")
    assert run.record()["results"]["test"]["top1"] == 1
    return tiny_recipe("int8", data=data, steps=0, init="parent", augment=[])


def rename_class(old, new):
    for split in ("train", "test"):
        Path("d", split, old).rename(Path("d", split, new))


def test_a_renamed_class_keeps_its_weights(cli, parent):
    rename_class("dark", "night")
    record = train(parent, "run").record()
    assert record["classes"] == ["night", "grey", "light"]
    assert record["results"]["test"]["top1"] == 1
    assert cli("eval", "run", "--data", "d") == "top1 1.0000\n"
    rename_class("light", "day")
    with pytest.raises(QCompileError, match="was not trained on the classes day, night"):
        train(parent, "ambiguous")


def test_classes_that_remain_keep_their_weights(parent):
    for split in ("train", "test"):
        shutil.rmtree(f"d/{split}/dark")
    train(parent, "run")
    before, after = (load_file(f"{run}/weights.safetensors") for run in ("parent", "run"))
    assert torch.equal(after["fc.weight"], before["fc.weight"][1:])


@pytest.mark.parametrize(("name", "stem"), [("resnet18", "conv1"), ("birealnet18", "stem.conv")])
def test_small_grey_images_keep_a_pretrained_stem(name, stem):
    state = MODELS[name](classes=10, width=4).state_dict()
    save_file(state, "w.safetensors")
    train(tiny_recipe("float", model=f"{name}:width=4", steps=0, init="w.safetensors"), "run")
    kept = load_network("run").state_dict()[f"{stem}.weight"]
    assert torch.equal(kept, state[f"{stem}.weight"].sum(1, keepdim=True))


@pytest.mark.parametrize(("name", "side"), [("resnet20", 4), ("plain18", 2)])
def test_a_halving_stem_halves_every_stage_of_a_small_image(name, side):
    model = MODELS[name]((3, 32, 32), width=4, halve=True)
    assert model.stages(torch.zeros(2, 3, 32, 32))[-1].shape[2:] == (side, side)


def test_a_halving_stem_still_halves_with_starting_weights_for_a_small_image():
    model = MODELS["resnet18"]((3, 96, 96), width=4, halve=True)
    model.adapt_weights(MODELS["resnet18"]((3, 32, 32), width=4).state_dict())
    assert model.stages(torch.zeros(2, 3, 96, 96))[0].shape[2:] == (48, 48)
