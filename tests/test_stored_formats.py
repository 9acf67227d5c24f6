"""Files as each format version first wrote them. Add a folder for a new version; never edit one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import qcompile
from qcompile.api.execution import open_build
from qcompile.api.runs import Run
from support import assert_agree, require_target

VERSIONS = sorted(Path(__file__).with_name("stored").iterdir())
pytestmark = pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)


def test_a_finished_run_builds_reports_and_starts_another(cli, stored):
    run, example = stored / "finished", np.load(stored / "example.npz")
    cli("build", run, "--out", "build")
    assert_agree(qcompile.runtime.load("build")(example["x"]), example["y"])
    cli("report", run, "--out", "report.html")
    methods = [f"--method={method}" for method in Run(run).record()["recipe"]["method"]]
    cli("train", "--model", "cnn:width=2", *methods, "--init", run, "--epochs", 0, "--out", "next")
    assert "warning" not in cli.output.err


def test_an_interrupted_run_resumes(cli, stored):
    shutil.copytree(stored / "interrupted", "run")
    cli("train", "--resume", "--out", "run")
    assert "resuming at step 5 of 6" in cli.output.err
    ours, theirs = (
        load_file(run / "weights.safetensors") for run in (Path("run"), stored / "finished")
    )
    np.testing.assert_allclose(ours["fc.weight"], theirs["fc.weight"], atol=0.01)


def test_a_build_runs_verifies_and_is_inspected(cli, stored):
    require_target("x86-sse4")
    build, example = shutil.copytree(stored / "built", "build"), np.load(stored / "example.npz")
    cli("verify", build)
    cli("inspect", build)
    assert "10,816 bytes" in cli.output.out
    assert_agree(open_build(build)(example["x"]), example["y"])
    cli("build", stored / "finished", "--out", build)


def test_tunings_keep_their_effect(stored):
    tilings = json.loads((stored / "tunings.json").read_text())["tilings"]
    graph = Run(stored / "finished").graph()
    tuned = qcompile.build(graph, "x86-sse4", tunings=stored / "tunings.json")
    layers = qcompile.runtime.read_manifest(tuned)["layers"]
    by_input = {key.split()[2]: tile for key, tile in tilings.items()}
    assert [x["tile"] for x in layers] == [
        by_input[s] for s in ("8x8x1", "8x8x2", "4x4x4", "1x1x32")
    ]
