"""A run of format version 2, with a plan of version 1, as first written. Never edit it."""

from pathlib import Path

import numpy as np

import qcompile
from qcompile.api.runs import Run
from support import assert_agree

STORED = Path(__file__).with_name("stored")
RUN = STORED / "run-version2"


def test_it_builds_and_reports(cli):
    example = np.load(STORED / "example.npz")
    cli("build", RUN, "--out", "build")
    assert_agree(qcompile.runtime.load("build")(example["x"]), example["y"])
    cli("report", RUN, "--out", "report.html")


def test_training_goes_on_with_its_plan(cli):
    cli("train", "--init", RUN, "--epochs", 1, "--out", "next")
    layers = qcompile.ir.summarize(Run(Path("next")).graph())["layers"]
    assert [layer["weight_bits"] for layer in layers] == [8, 4, 4, 8]
