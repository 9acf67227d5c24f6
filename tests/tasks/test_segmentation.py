import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import qcompile
from qcompile import QCompileError
from qcompile.data import load_data
from qcompile.data.base import IGNORED
from qcompile.tasks import ModelInfo, task_of
from qcompile.training import Recipe, train
from support import COLOURS, UNLABELLED, mask_folders, save_image, scene


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An 8-bit U-Net's run, its build and its data."""
    folder = tmp_path_factory.mktemp("segmenter")
    data = mask_folders(folder / "data")
    Path(data, "classes.txt").write_text("ground\nred\nblue\nunlabelled\n")
    settings = {"model": "unet:width=8,depth=2", "data": data, "ignore_label": UNLABELLED}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run = train(
            Recipe.of(settings, {"method": "int8", "steps": 50, "lr": 0.02}), folder / "run"
        )
    return run, qcompile.build(run.graph(), out=folder / "build"), data


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{}/{}.png", "{}annot/{}.png"),
        ("{}/{}.png", "{}_labels/{}_L.png"),
        ("{}_images/{}.png", "{}_masks/{}_mask.png"),
        ("{}/images/{}.png", "{}/masks/{}.png"),
        ("images/{}/{}.png", "annotations/{}/{}.tif"),
    ],
)
def test_usual_layouts(images, masks):
    data = load_data(mask_folders("d", images, masks), ignore_label=UNLABELLED)
    assert (data.classes, len(data.train), len(data.test)) == (("0", "1", "2"), 5, 5)
    expected = np.where(scene(4)[1] == UNLABELLED, IGNORED, scene(4)[1].astype(int))
    assert (data.test.load([4])[1][0] == expected).all()


def test_masks_of_white_on_black_with_no_split():
    for number in range(5):
        save_image(f"d/images/{number}.jpg", scene(number)[0])
        save_image(f"d/masks/{number}.png", np.dstack([(scene(0)[1] == 1) * np.uint8(255)] * 3))
    data = load_data("d")
    assert (data.classes, len(data.train), len(data.test)) == (("0", "1"), 4, 1)
    assert (data.test.load([0])[1][0] == (scene(0)[1] == 1)).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, r"0\.png has no mask"),
        (lambda path: save_image(path, scene(0)[0]), "it is in colour"),
        (lambda path: save_image(path, scene(0)[1], format="JPEG"), "save masks as PNG"),
        (lambda path: save_image(path, scene(0)[1][1:]), "its mask is 26x17"),
        (lambda path: Path("d/classes.txt").write_text("a\nb\nc"), "--set ignore_label=3"),
    ],
)
def test_a_bad_mask_is_named(spoil, message):
    spoil(Path(mask_folders("d"), "trainannot/0.png"))
    with pytest.raises(QCompileError, match=message):
        load_data("d")


def test_masks_follow_their_pixels_through_augmentation():
    split = load_data(mask_folders("d"), (3, 36, 52)).train
    samples, labels = split.load(np.arange(5), np.random.default_rng(0))
    split.flip(samples, labels, np.arange(5) % 2 == 0)
    nearest = np.square(samples[:, None] * 255 - COLOURS[..., None, None]).sum(2).argmin(1)
    assert (nearest == labels).mean() > 0.98


def test_scores_and_loss_by_hand():
    task = task_of(ModelInfo([(3, 2, 4)], [(4, 1, 2)], {"task": "segmentation"}))
    scores = np.array([[[[30, 0]], [[0, 30]], [[0, 0]], [[0, 0]]]], np.float32)
    labels = np.array([[[0, 0, 1, 0], [0, IGNORED, 1, 2]]])
    assert task.scores([task.tally([scores], labels)]) == pytest.approx(
        {"miou": (3 / 4 + 2 / 4 + 0) / 3, "pixel_accuracy": 5 / 7}
    )
    loss, outputs = task.loss(0), [torch.from_numpy(scores)]
    right = torch.tensor([[[0, 0, 1, 1]] * 2])
    assert loss(outputs, right) < 1e-6 < 1 < loss(outputs, 1 - right)
    assert loss(outputs, torch.full_like(right, IGNORED)) == 0


def test_a_build_scores_as_its_run_did_and_needs_no_pytorch(trained):
    run, build, data = trained
    program = (
        "import sys, qcompile.cli\n"
        "try: qcompile.cli.main(sys.argv[1:])\n"
        "finally: assert not {'torch', 'tvm'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, "eval", build, "--data", data, "--json"]
    scores = json.loads(subprocess.check_output(command))
    assert scores == pytest.approx(run.record()["results"]["test"], abs=0.01)
    assert list(scores) == ["miou", "pixel_accuracy"] and scores["miou"] > 0.85


def test_run_writes_a_mask_and_an_overlay_of_the_photos_size(cli, trained):
    photo, truth = (np.repeat(np.repeat(x, 3, 0), 2, 1) for x in scene(2))
    save_image("photo.png", photo)
    for _ in range(2):  # an earlier result may be replaced
        line = cli("run", trained[1], "photo.png", "--out", "mask.png", "--draw", "overlay.jpg")
    assert line.startswith("photo.png: ground (") and "red (" in line
    assert (np.array(Image.open("mask.png")) == truth)[truth != UNLABELLED].mean() > 0.95
    assert Image.open("overlay.jpg").size == (52, 54)

    photos = sorted(Path(trained[2], "test").iterdir())
    cli("run", trained[1], *photos, "--out", "masks")
    assert sorted(path.name for path in Path("masks").iterdir()) == [p.name for p in photos]
    cli("run", trained[1], *photos, "--out", "one.png", fails="give it a folder")


def test_run_replaces_no_photo_and_no_true_mask(cli, trained):
    for name in "ab":
        save_image(f"{name}.jpg", scene(0)[0])
    cli("run", trained[1], "--draw", "a.jpg", "b.jpg", fails="may not be an earlier result")
    masks, photo = Path(trained[2], "testannot"), Path(trained[2], "test/0.png")
    cli("run", trained[1], photo, "--out", masks, fails="may not be an earlier result")
    cli("run", trained[1], "a.jpg", "--out", "x.png", "--draw", "x.png", fails="two results")


def test_a_model_and_data_of_different_tasks_are_refused(cli, trained):
    cli("train", "--data", trained[2], fails="need a model that scores each pixel")
    cli("train", "--model", "unet", fails="the model is for segmentation, which needs masks")
