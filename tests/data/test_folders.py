import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qcompile import QCompileError
from qcompile.data import Preprocess, load_data
from qcompile.data.images import read_image
from qcompile.tasks import ModelInfo, task_of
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
    image_folders("d", side=128, count=250)  # far more than any machine's threads read ahead
    tracemalloc.start()
    data = load_data("d")
    assert sum(len(labels) for _, labels in data.train.batches(2)) == 500
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500 * 128 * 128 * 3 / 2


@pytest.mark.parametrize(
    ("splits", "sizes"),
    [
        ([""], (16, 4)),
        (["train"], (16, 4)),
        (["Train", "Test"], (20, 20)),
        (["training", "validation"], (20, 20)),
        (["seg_train/seg_train", "seg_test/seg_test"], (20, 20)),
        (["archive/training_set", "archive/test_set"], (20, 20)),
        (["archive"], (16, 4)),
    ],
)
def test_usual_layouts(splits, sizes):
    data = load_data(image_folders("d", count=10, splits=splits))
    assert data.classes == ("cat", "dog") and (len(data.train), len(data.test)) == sizes
    assert np.bincount(data.test.load(np.arange(sizes[1]))[1]).tolist() == [sizes[1] // 2] * 2
    assert not set(data.train.paths) & set(data.test.paths)


def test_a_class_may_be_called_train():
    assert load_data(image_folders("d", ("bus", "train"), splits=[""])).classes == ("bus", "train")
    with pytest.raises(QCompileError, match="no folder for each class"):
        load_data(image_folders("flat", ("train", "test"), splits=[""]))


def test_a_split_made_here_is_recorded_and_never_scores_a_training_image(cli):
    image_folders("d", count=10, splits=[""])
    run = train(tiny_recipe("float", data="d", steps=30, seed=5), "run")
    held_out = run.record()["split"]["test"]
    assert held_out == list(map(str, load_data("d").test.paths))
    shutil.copy("d/dog/0.png", "d/cat/mislabelled.png")
    assert cli("eval", "run", "--data", shutil.move("d", "moved")) == "top1 0.8000\n"
    assert "the 5 of 21 images" in cli.output.err
    cli("eval", "run", "--data", image_folders("new", side=13, splits=[""]))
    assert not cli.output.err


def test_no_image_is_passed_over():
    image_folders("d", count=1)
    for name, format in (
        ("a.jfif", "JPEG"),
        ("b.tga", "TGA"),
        ("c.jpg_large", "JPEG"),
        ("d", "PNG"),
    ):
        save_image(f"d/train/cat/{name}", CLEAN, format=format)
    Path("d/train/cat/loop").symlink_to("..")
    assert len(load_data("d").train) == 6
    Path("d/train/cat/phone.HEIC").write_bytes(b"ftypheic")
    with pytest.raises(QCompileError, match=r"phone\.HEIC: convert \.heic files"):
        load_data("d")


def test_classes_neither_appear_nor_vanish():
    image_folders("d", splits=["train"])
    image_folders("d", ("Cat", "DOG "), splits=["val"])
    image_folders("d", ("unknown",), splits=["test"])
    data = load_data("d")
    assert data.classes == ("cat", "dog") and data.validation is None
    assert data.test.load([0, 11])[1].tolist() == [0, 1]
    image_folders("d", ("cats",), splits=["val"])
    with pytest.raises(QCompileError, match="has classes that d/train lacks: cats"):
        load_data("d")
    with pytest.raises(QCompileError, match="has both Cat and cat"):
        load_data(image_folders("both", ("cat", "Cat")))
    assert load_data(image_folders("letters", ("a", "A"))).classes == ("A", "a")


def test_one_colour_image_among_many_keeps_the_colour(monkeypatch):
    monkeypatch.setattr("qcompile.data.survey.SURVEYED", 1)
    for number in range(6):
        save_image(f"d/{number % 2}/{number}.png", CLEAN if number == 5 else PICTURE)
    assert load_data("d").train.shape[0] == 3


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("black ink.png", np.dstack([PICTURE * 0] * 3 + [255 - PICTURE])),
        ("grey ink.png", np.dstack([PICTURE * 0, 255 - PICTURE])),
        ("white ink.png", np.dstack([PICTURE * 0 + 255] * 3 + [PICTURE])),
        ("padded.png", np.dstack([PICTURE] * 3 + [PICTURE * 0])),
        ("unit.tif", PICTURE.astype(np.float32) / 255),
        ("floats.tif", PICTURE.astype(np.float32)),
        ("integers.tif", PICTURE.astype(np.int32)),
        ("12 bits.png", (PICTURE / 255 * 4095).round().astype(np.uint16)),
    ],
)
def test_no_image_is_flattened(name, values):
    save_image(name, values)
    np.testing.assert_allclose(read_image(Path(name), (1, 16, 16))[0] * 255, PICTURE, atol=0.01)


@pytest.mark.parametrize("value", [-1000, 5, 1e6, np.nan])
def test_floats_of_no_usual_range_are_refused(value):
    save_image("a.tif", np.full((4, 4), value, np.float32))
    with pytest.raises(QCompileError, match=r"a\.tif: its values run from"):
        read_image(Path("a.tif"), (1, 4, 4))


def test_a_dark_deep_image_stays_dark_in_training_and_in_use(cli):
    for number in range(5):
        for name, value in (("dark", 250), ("light", 4000)):
            save_image(f"d/{name}/{number}.png", np.full((8, 8), value + number, np.uint16))
    run = train(tiny_recipe("float", data="d", steps=30, augment=[]), "run")
    assert run.record()["results"]["test"]["top1"] == 1
    model = ModelInfo.of(run.graph())
    preprocess = Preprocess.required(model.metadata)
    sample = task_of(model).read_photo(Path("d/dark/0.png"), preprocess)
    assert sample * preprocess.std + preprocess.mean == pytest.approx(250 / 4095, abs=0.002)


def test_a_large_jpeg_decoded_small_looks_the_same():
    save_image("large.jpg", CLEAN.resize((900, 700)), quality=95)
    save_image("large.png", Image.open("large.jpg"))
    quick, exact = (read_image(Path(f"large.{x}"), (3, 32, 32), 0.875) for x in ("jpg", "png"))
    np.testing.assert_allclose(quick, exact, atol=0.03)


def test_small_images_are_decoded_once_and_stay_the_same():
    split = load_data(image_folders("data", side=8, count=3)).train
    indices = np.arange(len(split))
    first = split.load(indices)[0]
    shutil.rmtree("data")
    assert (split.load(indices)[0] == first).all()
