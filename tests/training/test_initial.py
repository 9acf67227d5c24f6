import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from qcompile.models import cnn
from qcompile.training import train
from support import tiny_recipe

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
