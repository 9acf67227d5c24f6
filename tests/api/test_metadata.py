import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import qcompile
from qcompile import QCompileError
from qcompile.api.runs import Run
from qcompile.data import load_data
from qcompile.data.classes import in_models_order
from qcompile.runtime import ModuleError, load
from support import REPOSITORY, image_folders, save_image

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3), np.uint8)


@pytest.fixture
def graph():
    model = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    return qcompile.freeze(qcompile.prepare(model, torch.randn(2, 3, 4, 4), "float"))


def test_a_build_takes_pixels_only_once_it_is_told_how(cli, graph):
    save_image("photo.png", PIXELS[0])
    with pytest.raises(ModuleError, match="--mean and --std"):
        load(qcompile.build(graph, out="unknown")).run_pixels(PIXELS)
    cli("run", "unknown", "photo.png", fails="give --mean and --std")
    cli("eval", "unknown", "--data", image_folders("pets"), fails="give --mean and --std")

    mean = np.array([0.4, 0.5, 0.6])
    expected = graph(((PIXELS / 255 - mean) / 0.25).transpose(0, 3, 1, 2).astype(np.float32))
    folder = qcompile.build(graph, out="known", mean=mean, std=0.25, classes=["cat", "dog"])
    np.testing.assert_allclose(load(folder).run_pixels(PIXELS), expected, atol=1e-5)
    best = ["cat", "dog"][expected.argmax()]
    assert cli("run", folder, "photo.png").startswith(f"photo.png: {best} (")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": [0.5, 0.5]}, "do not suit images of 3 channels"),
        ({"mean": [124, 116, 104], "std": 58}, "divide those meant for 0 to 255 by 255"),
        ({"std": 0}, "cannot normalise"),
        ({"mean": []}, "cannot normalise"),
        ({"mean": "imagenet"}, "mean is one number"),
        ({"classes": ["cat"]}, "has 2 classes, but 1 were named"),
        ({"classes": "ab"}, "a list of names"),
    ],
)
def test_wrong_metadata_is_refused(graph, options, message):
    with pytest.raises(QCompileError, match=message):
        qcompile.build(graph, **options)


def test_a_run_on_ready_floats_does_not_invent_a_preprocessing(cli):
    labels = np.arange(64) % 2
    x = ((labels * 0.2 + 0.7 - 0.8) / 0.1).astype(np.float32).reshape(-1, 1, 1, 1)
    x = np.tile(x, (1, 1, 4, 4))
    np.savez("d.npz", x_train=x, y_train=labels, x_test=x, y_test=labels)
    cli("train", "--data=d.npz", "--model=lenet300", "--method=float", "--set=steps=30", "--out=r")
    assert qcompile.ir.load("r").metadata["preprocess"] is None

    Path("names.txt").write_text("\ufeffdark\r\nlight\r\n\r\n")
    cli("build", "r", "--mean=0.8", "--std=0.1", "--classes=names.txt", "--out=b")
    save_image("dark.png", np.full((4, 4), 178, np.uint8))
    assert cli("run", "b", "dark.png").startswith("dark.png: dark")
    assert cli("eval", "b", "--data=d.npz") == "top1 1.0000\n"  # not normalised a second time


def test_a_version_1_run_on_ready_floats_forgets_its_invented_preprocessing():
    run = Run(shutil.copytree(REPOSITORY / "tests/stored/version1/finished", Path("run")))
    assert run.graph().metadata["preprocess"]["mean"] == [0.3046]
    record = json.loads(run.record_file.read_text())
    record["preprocess"] |= {"mean": [0.0], "std": [1.0]}
    run.record_file.write_text(json.dumps(record))
    assert run.graph().metadata["preprocess"] is None


@pytest.mark.parametrize(
    ("known", "names", "labels"),
    [
        (["dog", "cow", "cat"], ("Cat", "dog"), [2, 0]),
        ([], ("cat", "cow", "dog"), [0, 1, 2]),
        ([], ("0", "2"), [0, 2]),
        ([], ("1", "10", "2"), "nothing says which"),
        (["dog", "cow", "cat"], ("0", "1", "2"), "not trained on the classes 0, 1, 2"),
        ([], ("cat", "dog"), "nothing says which"),
        (["dog", "cow", "cat"], ("cat", "fox"), "not trained on the classes fox"),
    ],
)
def test_classes_are_matched_by_name_or_refused(known, names, labels):
    data = load_data(image_folders("d", names, count=1))
    if isinstance(labels, str):
        with pytest.raises(QCompileError, match=labels):
            in_models_order(data, known, 3)
    else:
        assert next(in_models_order(data, known, 3).test.batches(9))[1].tolist() == labels
