import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qcompile.data import load_data
from qcompile.training import train
from support import image_folders, same_weights, save_image, tiny_recipe

# Grey and in large blocks, so that every mode and size below can hold it exactly.
PICTURE = np.kron(np.array([[0, 90], [200, 255]], np.uint8), np.ones((8, 8), np.uint8))
CLEAN = Image.fromarray(PICTURE).convert("RGB")


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(path, CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.JPG", lambda path: save_image(path, CLEAN, quality=100)),
        ("grey.png", lambda path: save_image(path, CLEAN.convert("L"))),
        ("palette.png", lambda path: save_image(path, CLEAN.quantize(4))),
        ("clear.png", lambda path: save_image(path, CLEAN.quantize(5), transparency=b"\xff" * 4)),
        ("alpha.png", lambda path: save_image(path, CLEAN.convert("RGBA"))),
        ("cmyk.tif", lambda path: save_image(path, CLEAN.convert("CMYK"))),
        ("deep.png", lambda path: save_image(path, PICTURE.astype(np.uint16) * 257)),
        ("turned.png", rotated),
        ("wide.png", lambda path: save_image(path, np.pad(PICTURE, [(0, 0), (4, 4)]))),
        ("café au lait.png", lambda path: save_image(path, CLEAN)),
        ("nested/a.png", lambda path: save_image(path, CLEAN)),
        ("really a png.jpg", lambda path: save_image(path, CLEAN, format="PNG")),
    ],
)
def test_an_image_reads_the_same_however_it_was_saved(name, save):
    save_image("d/train/x/clean.png", CLEAN)
    save(Path("d/test/x") / name)
    data = load_data("d")
    np.testing.assert_array_equal(data.test.load([0])[0], data.train.load([0])[0])


def test_litter_changes_nothing():
    image_folders("clean")
    shutil.copytree("clean", "messy")
    for litter in (".DS_Store", "cat/.DS_Store", "cat/._0.png", "__MACOSX/cat/._1.png",
                   "dog/Thumbs.db", "dog/notes.txt", ".ipynb_checkpoints/0.png"):  # fmt: skip
        (Path("messy/train") / litter).parent.mkdir(parents=True, exist_ok=True)
        (Path("messy/train") / litter).write_bytes(b"\0\5\26\7")
    Path("messy/train/empty").mkdir()
    for name, workers in (("clean", 0), ("messy", 2)):
        train(tiny_recipe("xnor", data=name, steps=3, workers=workers), f"{name}-run")
    assert same_weights("clean-run", "messy-run")


def test_a_class_absent_from_one_split_keeps_its_number():
    shutil.rmtree(Path(image_folders("d", ("ant", "bee", "cow"))) / "test" / "ant")
    data = load_data("d")
    assert data.classes == ("ant", "bee", "cow")
    assert set(data.test.load(np.arange(12))[1]) == {1, 2}


def test_two_spellings_of_an_accent_are_one_class():
    save_image("d/train/caf\u00e9/a.png", CLEAN)
    save_image("d/test/cafe\u0301/a.png", CLEAN)
    assert load_data("d").classes == ("caf\u00e9",)


def test_mixed_sizes_are_brought_to_one():
    for number, size in enumerate([(300, 400), (500, 280), (260, 260)]):
        for split in ("train", "val"):
            save_image(f"d/{split}/x/{number}.jpg", CLEAN.resize(size))
    data = load_data("d")
    assert data.test.load(np.arange(3))[0].shape == (3, 3, 224, 224)
    crops = [data.train.load([0], np.random.default_rng(seed))[0] for seed in (0, 0, 1)]
    assert (crops[0] == crops[1]).all() and (crops[0] != crops[2]).any()


def test_val_validates_only_beside_test():
    both = load_data(image_folders("both", splits=("train", "val", "test")))
    assert "val" in both.validation.paths[0].parts and "test" in both.test.paths[0].parts
    assert load_data(image_folders("one", splits=("train", "val"))).validation is None


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cut", [0, 100])
def test_an_unreadable_image_is_named(cli, workers, cut):
    broken = Path(image_folders("d")) / "train" / "dog" / "3.png"
    broken.write_bytes(broken.read_bytes()[:cut])
    cli("train", "--data", "d", "--set", f"workers={workers}", fails=f"the image {broken}")


def test_images_are_not_held_in_memory():
    image_folders("d", side=128, count=50)
    tracemalloc.start()
    data = load_data("d")
    assert sum(len(labels) for _, labels in data.train.batches(2)) == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 128 * 128 * 3 / 2
