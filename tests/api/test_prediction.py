from pathlib import Path

import numpy as np
import pytest

from qcompile import QCompileError
from qcompile.api import evaluation, prediction
from qcompile.api.prediction import run_files
from qcompile.runtime import Module
from qcompile.tasks import ModelInfo, Task, base, task_of
from qcompile.training import train
from support import save_image, tiny_recipe

MODEL = ModelInfo([(3, 2, 2)], [(3,)], {"preprocess": {"mean": [0], "std": [1], "centre": 1}})


def run(*paths, out=None):
    def mean_colour(x):
        return x.mean((2, 3))

    return list(run_files(mean_colour, task_of(MODEL), list(map(Path, paths)), out and Path(out)))


def test_many_files_keep_their_order_across_calls(monkeypatch):
    monkeypatch.setattr(prediction, "VALUES_PER_CALL", 30)
    for number in range(7):
        save_image(f"{number}.png", np.full((2, 2, 3), number, np.uint8))
    np.save("two.npy", np.ones((2, 3, 2, 2)))
    names = ["0.png", "two.npy", *(f"{number}.png" for number in range(1, 7))]
    for _ in range(2):  # an earlier result may be replaced
        lines = run(*names, out="y.npy")
    assert [line.partition(":")[0] for line in lines[:4]] == [
        "0.png",
        "two.npy[0]",
        "two.npy[1]",
        "1.png",
    ]
    np.testing.assert_allclose(np.load("y.npy")[:, 0] * 255, [0, 255, 255, *range(1, 7)], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.jpg", lambda path: save_image(path, np.zeros((2, 2), np.uint8))),
        ("input.npy", lambda path: np.save(path, np.ones((3, 2, 2), np.float32))),
        ("labels.npy", lambda path: np.save(path, np.arange(3))),
        ("data.npz", lambda path: np.savez(path, x_train=np.ones(3, np.float32))),
        ("notes.npy", lambda path: Path(path).write_text("notes")),
    ],
)
def test_a_slip_of_the_shell_loses_no_file(name, save):
    save(name)
    np.save("x.npy", np.ones((3, 2, 2)))
    before = Path(name).read_bytes()
    with pytest.raises(QCompileError, match=r"end its name in|may not be an earlier result"):
        run("x.npy", out=name)
    assert Path(name).read_bytes() == before


def test_an_array_of_raw_pixels_is_not_taken_for_ready_floats():
    np.save("x.npy", np.ones((3, 2, 2), np.uint8))
    with pytest.raises(QCompileError, match="holds bytes"):
        run("x.npy")


def test_much_scoring_goes_through_a_build():
    finished = train(tiny_recipe("xnor", steps=20), "run")
    graph = finished.graph()
    with evaluation.predictor(graph, 100) as predict:
        assert predict is graph
    labelled = evaluation.data_for(ModelInfo.of(graph), "digits")
    with evaluation.predictor(graph, 10**7) as predict:
        assert isinstance(predict, Module)
        scores = evaluation.score(predict, labelled.task, labelled.data.test, labelled.preprocess)
    assert scores == finished.record()["results"]["test"]


def test_a_task_from_outside_trains_and_scores(monkeypatch):
    monkeypatch.setattr(base, "TASKS", dict(base.TASKS))

    class Ordinal(Task):
        name, labels, example_model, class_count = "ordinal", "grades", "any model", 10
        accepts = classmethod(lambda cls, model: True)

        def loss(self, label_smoothing):
            return lambda outputs, labels: (outputs[0][:, 0] - labels).abs().mean()

        def tally(self, outputs, labels):
            return np.abs(outputs[0][:, 0] - labels)

        def scores(self, tallies):
            return {"nearness": -float(np.concatenate(tallies).mean())}

    Path("grades.py").write_text(
        "import dataclasses, qcompile\n"
        "def make(): return dataclasses.replace(qcompile.data.load_data('digits'), task='ordinal')"
    )
    recipe = tiny_recipe("float", data="grades.py:make", steps=60, validation=50, keep_best=True)
    finished = train(recipe, "run")
    assert finished.record()["results"]["test"]["nearness"] > -2
    assert isinstance(task_of(ModelInfo.of(finished.graph())), Ordinal)
