"""A run of format version 2, as it was first written. Never edit the sample."""

from pathlib import Path

from qcompile.api.runs import Run
from qcompile.training import Recipe, train
from support import image_folders

STORED = Path(__file__).with_name("stored") / "version2"


def test_it_scores_only_unseen_images_and_starts_another_run(cli):
    data = image_folders("photos", count=5, splits=[""], suffix=".ppm")
    assert Run(STORED).record()["results"] == {"test": {"top1": 1}}
    assert cli("eval", STORED, "--data", data) == "top1 1.0000\n"
    assert "the 2 of 10 images" in cli.output.err
    again = train(Recipe.of({"init": str(STORED), "data": data, "epochs": 0}), "again").record()
    for key in ("split", "preprocess", "classes", "results"):
        assert again[key] == Run(STORED).record()[key]
