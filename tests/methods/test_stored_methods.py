"""Runs of the methods whose state has changed, as each format version wrote them."""

import shutil
from pathlib import Path

import pytest
import torch

from qcompile.api.runs import Run
from qcompile.training.networks import load_network
from support import assert_agree

STORED = Path(__file__).with_name("stored")


def runs(state):
    found = sorted(STORED.glob(f"*/*-{state}"))
    return pytest.mark.parametrize("run", found, ids=lambda run: f"{run.parent.name}-{run.name}")


@runs("interrupted")
def test_a_checkpoint_resumes(cli, run):
    shutil.copytree(run, "run")
    cli("train", "--resume", "--out", "run")
    assert "resuming at step 10 of 12" in cli.output.err
    assert "validation" in Run(Path("run")).record()["results"]


@runs("finished")
def test_a_finished_run_loads_as_the_network_that_it_froze(cli, run):
    x = torch.randn(16, 1, 8, 8)
    assert_agree(load_network(str(run))(x).detach().numpy(), Run(run).graph()(x.numpy()))
    cli("train", "--init", run, "--epochs", 1, "--out", "next")
    assert "warning" not in cli.output.err
