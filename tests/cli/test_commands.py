import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from qcompile.api.runs import Run
from qcompile.training import train
from support import image_folders, require_target, tiny_recipe


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(tiny_recipe("xnor", epochs=2, validation=100), "run")
    return folder / "run"


def test_the_defaults_reach_97_percent_on_arm(cli):
    require_target("arm")
    assert cli("train").startswith("runs/cnn-xnor  test top1 0.9")
    assert cli("build", "--target", "arm") == "build/cnn-xnor-arm\n"
    assert "stem.conv, fc: float, since it is not quantized" in cli.output.err
    compiled = json.loads(cli("eval", "build/cnn-xnor-arm", "--data", "digits", "--json"))
    assert compiled["top1"] >= 0.97
    assert compiled == json.loads(cli("eval", "runs/latest", "--data", "digits", "--json"))
    assert "integer tensors exact" in cli("verify", "build/cnn-xnor-arm")


def test_inspect_run_and_bench(cli, trained):
    cli("build", trained, "--out", "build")
    of_run, of_build = (json.loads(cli("inspect", x, "--json")) for x in (trained, "build"))
    assert [x["weight_bits"] for x in of_run["layers"]] == [32, 1, 1, 32]
    assert [x["kernel"] for x in of_build["layers"]] == ["float", "popcount", "popcount", "float"]
    assert of_build["layers"][1]["macs"] == 8 * 8 * 16 * 8 * 9
    assert re.search(r"features\.0\.conv +1 +1 +73,728 +\d+ +popcount", cli("inspect", "build"))

    x = np.random.default_rng(0).standard_normal((3, 1, 8, 8), np.float32)
    np.save("x.npy", x)
    assert len(cli("run", "build", "x.npy", "--out", "y.npy").splitlines()) == 3
    np.testing.assert_allclose(np.load("y.npy"), Run(trained).graph()(x), atol=1e-4)
    np.save("wrong.npy", x[..., :7])
    cli("run", "build", "wrong.npy", fails="has shape (3, 1, 8, 7); the model takes (1, 8, 8)")
    cli("run", "build", "x.npy", "--out", "x.npy", fails="is also an input")

    timing = json.loads(cli("bench", "build", "--seconds", 0.01, "--profile", "--json"))
    assert timing["min_ms"] <= timing["median_ms"]
    layers = [step for step in timing["steps"] if "name" in step]
    assert [step["name"] for step in layers] == [x["name"] for x in of_build["layers"]]


def test_a_photo_gets_its_class_name(cli):
    image_folders("pets", ("black cat", "white <dog>"))
    cli("train", "--data", "pets", "--model", "cnn:width=8", "--set", "steps=40")
    cli("build", "--out", "build")
    lines = cli("run", "build", "pets/test/white <dog>/0.png", "pets/test/black cat/0.png")
    assert re.findall(r"png: (.*?) \(", lines) == ["white <dog>", "black cat"]
    shutil.rmtree("pets/train/black cat")
    shutil.rmtree("pets/test/black cat")
    assert cli("eval", "build", "--data", "pets") == "top1 1.0000\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x.flatten(1).cumsum(1)", "mine.py:5"),
        ("return x if x.sum() > 0 else -x", "mine.py:5"),
        ("return self.fc(x.flatten(1))", "fc"),
    ],
)
def test_a_model_that_cannot_compile_is_explained_before_training(cli, body, message):
    Path("mine.py").write_text(
        "from torch import nn\nclass Net(nn.Module):\n"
        "    def __init__(self): super().__init__(); self.fc = nn.Linear(3, 3)\n"
        f"    def forward(self, x):\n        {body}\n"
    )
    cli("train", "--model", "mine.py:Net", "--method", "float", fails=message)
    assert not Path("runs").exists()


def test_mistakes_get_one_message(cli, trained):
    cli("build", fails="there is no run here yet")
    cli("build", trained, "--target", "arm64", fails="did you mean 'arm'")
    cli("build", "nowhere", fails="there is no run or build at nowhere")
    cli("verify", trained, fails="is not a qcompile build")
    cli("eval", trained, "--data", "digit", fails="did you mean 'digits'")
    assert not list(Path().iterdir())


def test_methods_and_passes_are_listed_with_options(cli):
    assert re.search(r"dorefa +layers w=2 a=2 rescale=True +Uniform levels", cli("methods"))
    assert re.search(r"absorb-flatten +lowering +least_channels=16", cli("passes"))


def test_metrics_as_json_lines_and_for_tensorboard(trained):
    rows = list(map(json.loads, (trained / "metrics.jsonl").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == [1, 2] and 0 < rows[1]["sign_flips"] < 0.5
    events = EventAccumulator(str(trained / "tensorboard")).Reload().Scalars("sign_flips")
    assert [e.value for e in events] == pytest.approx([row["sign_flips"] for row in rows])


def test_the_report_is_one_page_in_which_names_stay_text(cli, trained):
    run = shutil.copytree(trained, "<script>$x^&")
    cli("build", run, "--out", "build")
    cli("report", run, "build", "--out", "report.html")
    page = Path("report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;$x^&amp;" in page
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 3
    assert re.search(r"features\.0\.conv.*popcount</td><td[^>]*>0\.\d+", page)
    Path("mine.html").write_text("mine")
    cli("report", run, "--out", "mine.html", fails="is not a report")


def test_tuned_schedules_are_verified_kept_and_reused(cli, trained):
    cli("build", trained, "--tune", 0, "--out", "tuned")
    tunings = json.loads(Path("tunings.json").read_text())
    assert len(tunings["tunings"]) == 4
    cli("build", trained, "--tunings", "tunings.json", "--out", "again")
    assert Path("tuned/libmodel.so").read_bytes() == Path("again/libmodel.so").read_bytes()

    for (tuning,) in tunings["tunings"].values():
        tiling = tuning["tile"]
        tiling |= {"rows": 1, "columns": 1, "blocks": 1}
    Path("tunings.json").write_text(json.dumps(tunings))
    cli("build", trained, "--tunings", "tunings.json", "--out", "other")
    assert Path("tuned/libmodel.so").read_bytes() != Path("other/libmodel.so").read_bytes()
    cli("verify", "other")
