"""Files as each format version first wrote them. Add a folder for a new version; never edit one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import qcompile
from qcompile.api.runs import Run
from qcompile.codegen.schedules.tunings import Tunings
from support import assert_agree

VERSIONS = sorted(Path(__file__).with_name("stored").iterdir())
pytestmark = pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)


def test_a_finished_run_builds_reports_and_starts_another(cli, stored):
    run, example = stored / "finished", np.load(stored / "example.npz")
    cli("build", run, "--out", "build")
    assert len(Tunings.load(stored / "tunings.json").by_workload) == 4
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
