import json
from pathlib import Path

import pytest

from qcompile.training import Recipe, train
from qcompile.training.recipe import read_settings
from support import REPOSITORY, image_folders, mask_folders, voc_folder

RECIPES = sorted((REPOSITORY / "recipes").glob("**/*.toml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "unknown recipe key 'epoch'; did you mean 'epochs'"),
        ('epochs = "3"', "recipe key epochs='3': input should be a valid integer"),
        ("lr = nan", "recipe key lr"),
        ('optimizer = "adma"', "recipe key optimizer='adma': input should be 'adam'"),
        ("epochs = 1\nsteps = 1", "epochs or steps, not both"),
        ("model = cnn", "cannot read the recipe r.toml: Invalid value (at line 1"),
        ('model = "resnet81"', "did you mean 'resnet18'"),
        ('method = "dorefa:bits=2"', "unknown dorefa option 'bits'"),
        ("keep_best = true", "keep_best needs a validation split"),
    ],
)
def test_a_bad_recipe_is_refused_before_any_work(cli, text, message):
    Path("r.toml").write_text(text)
    cli("train", "r.toml", fails=message)
    assert [path.name for path in Path().iterdir()] == ["r.toml"]


def test_a_recipe_saved_on_windows(cli):
    text = '# caf\u00e9\r\nmodel = "lenet5"\r\nepochs = 2\r\n'
    Path("r.toml").write_bytes(text.encode("utf-8-sig"))
    assert read_settings(Path("r.toml")) == {"model": "lenet5", "epochs": 2}
    Path("r.toml").write_bytes(text.encode("utf-16"))
    cli("train", "r.toml", fails="save it as UTF-8")


def test_flags_override_the_recipe_and_the_run_records_all(cli):
    Path("r.toml").write_text('model = "cnn:width=4"\nsteps = 500\nseed = 1\nlr = 0.5\n')
    cli("train", "r.toml", "--epochs", 1, "--seed", 7, "--set", "lr=0.01", "--out", "run")
    record = json.loads(Path("run/run.json").read_text())
    expected = Recipe(model="cnn:width=4", epochs=1, seed=7, lr=0.01)
    assert Recipe.of(record["recipe"]) == expected
    assert {"qcompile", "torch"} <= record["versions"].keys()


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
@pytest.mark.sweep
def test_every_recipe_takes_a_step_on_small_files(path):
    recipe = Recipe.of(read_settings(path))
    small = {"steps": 1, "batch_size": 2, "init": None, "workers": 0, "image_size": None}
    name, _, options = recipe.model.partition(":")
    if name.startswith("retinanet"):
        voc_folder("data", count=2)
        options += ",width=8,backbone_width=4"
    elif name == "unet":
        mask_folders("data")
        options += ",width=2"
    else:
        image_folders("data", side=32, count=2)
        options += "" if name.startswith("lenet") else ",width=4"
    small |= {
        "data": "data",
        "model": f"{name}:{options}",
        "validation": bool(recipe.validation) / 2,
    }
    if "distill" in recipe.method:
        train(Recipe.of(small, {"method": "float"}), "teacher")
        small["init"] = "teacher"
    run = train(Recipe.of(read_settings(path), small), "run")
    assert json.loads(run.metrics_file.read_text())["step"] == 1
    assert "test" in run.record()["results"]
