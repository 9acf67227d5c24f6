import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from qcompile import QCompileError
from qcompile.methods import METHODS
from qcompile.training import job, train
from qcompile.training.checkpoints import load_checkpoint
from qcompile.training.trainer import Trainer
from support import REPOSITORY, method_spec, same_weights, tiny_recipe


@pytest.fixture
def at_step(monkeypatch):
    """Arranges for something to happen once, as the trainer begins a step."""

    def arrange(step, action):
        advance = Trainer.advance

        def watched(self, *batch):
            if self.step == step:
                monkeypatch.setattr(Trainer, "advance", advance)
                action(self)
            return advance(self, *batch)

        monkeypatch.setattr(Trainer, "advance", watched)

    return arrange


def saved_step(run="run"):
    return load_checkpoint(Path(run) / "checkpoint.pt")["step"]


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.sweep
def test_a_resumed_run_ends_bit_for_bit_the_same(name, at_step):
    recipe = tiny_recipe(
        method_spec(name),
        steps=18,
        validation=1200,  # which leaves epochs of seven steps
        keep_best=True,
        augment=["crop", "flip"],
        passes=f"{REPOSITORY}/examples/training_pass.py:InsertDropout",
    )
    train(recipe, "whole")
    for step, number in ((3, signal.SIGINT), (10, signal.SIGTERM)):
        at_step(step, lambda _, number=number: os.kill(os.getpid(), number))
        with pytest.raises(KeyboardInterrupt):
            train(recipe, "run", resume=True)
        assert saved_step() == step + 1
    train(recipe, "run", resume=True)
    assert same_weights("whole", "run")
    assert Path("whole/metrics.jsonl").read_text() == Path("run/metrics.jsonl").read_text()


def test_a_killed_run_continues_from_its_last_checkpoint(cli):
    arguments = ["train", "--model", "cnn:width=8", "--epochs", "30"]
    with subprocess.Popen([sys.executable, "-m", "qcompile", *arguments, "--out", "run"]) as job:
        while not Path("run/checkpoint.pt").exists():
            assert job.poll() is None
            time.sleep(0.01)
        job.kill()
    cli("build", "run", fails="has not finished; continue it with")
    cli("train", "--resume")
    cli(*arguments, "--out", "whole")
    assert same_weights("whole", "run")


def test_a_full_disk_keeps_the_last_checkpoint(at_step, monkeypatch):
    def half_written(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recipe = tiny_recipe("xnor", epochs=3, validation=1200)
    with monkeypatch.context() as disk:
        at_step(8, lambda _: disk.setattr(Path, "write_bytes", half_written))
        with pytest.raises(QCompileError, match="No space left on device; the last checkpoint"):
            train(recipe, "run")
    assert saved_step() == 7 and not list(Path("run").glob(".*"))
    train(recipe, "run", resume=True)
    train(recipe, "whole")
    assert same_weights("whole", "run")


def test_a_nan_loss_stops_with_the_last_good_checkpoint(at_step):
    at_step(9, lambda trainer: trainer.net.fc.bias.data.fill_(torch.nan))
    with pytest.raises(QCompileError, match="the loss is nan at step 10"):
        train(tiny_recipe("xnor", epochs=3, validation=1200), "run")
    state = load_checkpoint(Path("run/checkpoint.pt"))
    assert state["step"] == 7 and state["net"]["fc.bias"].isfinite().all()


def test_a_damaged_checkpoint_or_another_recipe_is_refused(at_step):
    recipe = tiny_recipe("xnor", steps=5)
    at_step(1, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(recipe, "run")
    with pytest.raises(QCompileError, match=r"began with lr=0\.01, not 0\.5"):
        train(tiny_recipe("xnor", steps=5, lr=0.5), "run", resume=True)
    Path("run/checkpoint.pt").write_bytes(Path("run/checkpoint.pt").read_bytes()[:-500])
    with pytest.raises(QCompileError, match="it is damaged"):
        train(recipe, "run", resume=True)


def test_no_run_is_overwritten():
    recipe = tiny_recipe("xnor", steps=1)
    assert [train(recipe).folder.name for _ in range(2)] == ["cnn-xnor", "cnn-xnor-2"]
    with pytest.raises(QCompileError, match="already exists; add --resume"):
        train(recipe, "runs/cnn-xnor")
    Path("thesis").mkdir()
    Path("thesis/run.tex").touch()
    with pytest.raises(QCompileError, match="already exists; choose another"):
        train(recipe, "thesis", resume=True)


def test_the_best_validation_is_kept(at_step):
    at_step(35, lambda trainer: trainer.net.fc.weight.data.normal_())
    run = train(tiny_recipe("xnor", steps=36, validation=1200, keep_best=True), "run")
    scores = [json.loads(row)["validation/top1"] for row in run.metrics_file.open()]
    assert run.record()["results"]["validation"]["top1"] >= max(scores) > scores[-1] + 0.2


def test_runs_started_together_never_share_a_folder(at_step):
    recipe = tiny_recipe("float", steps=2)

    def start_others(_):
        assert train(recipe).folder.name == "cnn-float-2"
        for resume in (False, True):
            with pytest.raises(QCompileError, match="another process is writing"):
                train(recipe, "runs/cnn-float", resume)

    at_step(0, start_others)
    assert train(recipe).folder.name == "cnn-float"


def test_a_folder_taken_while_the_data_loads_is_left_alone(monkeypatch):
    def load_slowly(*arguments):
        monkeypatch.setattr(job, "load_training_data", load)
        train(tiny_recipe("float", steps=1, lr=0.5), "run")
        return load(*arguments)

    load = job.load_training_data
    monkeypatch.setattr(job, "load_training_data", load_slowly)
    with pytest.raises(QCompileError, match="already exists"):
        train(tiny_recipe("float", steps=1), "run")
    assert json.loads(Path("run/run.json").read_text())["recipe"]["lr"] == 0.5
