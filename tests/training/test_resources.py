"""Memory, devices and ranks. No GPU is needed: CUDA's answers are stood in for."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from qcompile import QCompileError
from qcompile.data import Preprocess, load_data
from qcompile.tasks import ModelInfo, task_of
from qcompile.training import Recipe, memory, train
from qcompile.training.devices import autocast_type
from qcompile.training.ranks import Ranks, join_ranks
from qcompile.training.scoring import score_together
from qcompile.training.trainer import Trainer
from support import tiny_recipe


def test_the_default_batch_shrinks_for_photos_and_a_given_one_does_not():
    sizes = [memory.choose_batch_size(Recipe(), (3, side, side)) for side in (32, 224, 512)]
    assert sizes == [128, 32, 4]
    assert memory.choose_batch_size(Recipe(batch_size=128), (3, 224, 224)) == 128


def test_an_allocators_failure_names_the_setting(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        with pytest.raises(QCompileError, match=r"out of memory .* --set batch_size=16"):
            train(tiny_recipe("float", steps=1), "run")
    assert train(tiny_recipe("float", steps=1, batch_size=16), "run").record()["results"]


def test_a_container_that_would_kill_the_run_gets_the_message_first(monkeypatch):
    Path("memory.max").write_text(f"{4 << 30}\n")
    Path("memory.stat").write_text(f"anon {(4 << 30) - 1000}\nfile 12\n")
    monkeypatch.setattr(memory, "CGROUP", Path())
    with pytest.raises(QCompileError, match="out of memory with a batch of 32"):
        train(tiny_recipe("float", steps=1), "run")
    Path("memory.max").write_text("max\n")
    assert memory.available_bytes() > 1000


@pytest.mark.parametrize(("is_native", "expected"), [(False, None), (True, torch.bfloat16)])
def test_bfloat16_is_chosen_only_where_it_is_native(monkeypatch, is_native, expected):
    def is_supported(including_emulation=True):
        return is_native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)
    assert autocast_type("auto", torch.device("cuda")) == expected


def test_the_gpu_that_was_asked_for_is_the_current_one(monkeypatch):
    current = [torch.device("cuda:0")]

    @contextmanager
    def switch(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr("qcompile.training.ranks.choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device", switch)
    with join_ranks("cuda:1"):
        assert current[-1].index == 1
    assert current[-1].index == 0


def test_validation_runs_without_tf32(monkeypatch):
    def arrange(self, inputs):
        seen.add((len(inputs), convolutions.fp32_precision))
        return inputs

    seen, convolutions = set(), torch.backends.cudnn.conv
    before = convolutions.fp32_precision
    monkeypatch.setattr(Trainer, "_arrange", arrange)
    train(tiny_recipe("float", steps=1, validation=10), "run")
    assert seen == {(32, before), (10, "ieee")} and convolutions.fp32_precision == before


def test_each_rank_scores_its_own_share(monkeypatch):
    def predict(x):
        sizes.append(len(x))
        return x.reshape(len(x), -1)[:, 20:30]

    def score(rank, count):
        ranks = Ranks(torch.device("cpu"), rank, count)
        return score_together(predict, task, split, Preprocess(), ranks)

    sizes, gathered = [], []
    split, task = load_data("digits").test, task_of(ModelInfo([(1, 8, 8)], [(10,)], {}))
    alone = score(0, 1)
    monkeypatch.setattr(Ranks, "gather", lambda _, value: gathered.append(value) or gathered)
    assert [score(rank, 3) for rank in range(3)][-1] == alone
    assert sizes == [359, 120, 120, 119]
