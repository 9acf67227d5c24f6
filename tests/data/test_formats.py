import gzip
import hashlib
import io
import os
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from qcompile import QCompileError
from qcompile.data import downloads, load_data
from support import save_image

RANDOM = np.random.default_rng(0)
GREY = RANDOM.integers(0, 256, (6, 5, 4), np.uint8)
COLOUR = RANDOM.integers(0, 256, (6, 3, 32, 32), np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0], np.uint8)


def assert_holds(split, pixels, labels=LABELS):
    samples, found = split.load(np.arange(len(split)))
    np.testing.assert_array_equal((samples * 255).round(), pixels)
    np.testing.assert_array_equal(found, labels)


def idx_files(folder, suffix="", separator="-", encode=bytes):
    Path(folder).mkdir()
    for split in ("train", "t10k"):
        for kind, array in (("images", GREY), ("labels", LABELS)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            name = f"{split}-{kind}{separator}idx{array.ndim}-ubyte{suffix}"
            (Path(folder) / name).write_bytes(encode(header + array.tobytes()))
    return folder


def test_the_digits_hold_out_a_fifth():
    data = load_data("digits")
    assert (len(data.train), len(data.test), data.train.shape) == (1438, 359, (1, 8, 8))
    assert not set(data.train.indices) & set(data.test.indices)


@pytest.mark.parametrize(
    "style",
    [{}, {"suffix": ".gz", "encode": gzip.compress}, {"separator": "."}, {"suffix": ".gz"}],
    ids=["plain", "gzipped", "dotted", "unpacked by a browser"],
)
def test_idx(style):
    data = load_data(idx_files("idx", **style))
    assert_holds(data.test, GREY[:, None])
    assert data.classes == ("0", "1", "2")


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda data: data[:-1], "holds 119 values, not the 120"),
        (lambda data: gzip.compress(data)[:-9], "cannot read"),
        (lambda data: b"<html>404</html>", "is not an IDX file"),
    ],
)
def test_a_broken_idx_file_is_named(encode, message):
    with pytest.raises(QCompileError, match=message) as raised:
        load_data(idx_files("idx", encode=encode))
    assert "train-images-idx3-ubyte" in str(raised.value)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("hundred", [True, False])
def test_cifar(binary, hundred):
    folder = Path("data/cifar-100-python" if hundred else "data/cifar-10-batches")
    folder.mkdir(parents=True)
    ten = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    rows = COLOUR.reshape(6, -1)
    for name in ["train", "test"] if hundred else ten:
        if binary:
            coarse = [LABELS * 0] * hundred
            np.column_stack([*coarse, LABELS, rows]).tofile(folder / f"{name}.bin")
        else:
            batch = {"data": rows, "fine_labels" if hundred else "labels": LABELS.tolist()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    (folder / "batches.meta.txt").write_text("ant\nbee\ncow\n\n")
    data = load_data("data")
    assert_holds(data.test, COLOUR)
    assert (len(data.train), data.classes) == (6 if hundred else 30, ("ant", "bee", "cow"))


def test_a_cifar_pickle_runs_no_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("data_batch_1").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(QCompileError, match=r"it asks for \w+\.mkdir"):
        load_data(".")
    assert not Path("ran").exists()


def test_tiny_imagenet():
    pixels = COLOUR.transpose(0, 2, 3, 1)
    for number, name in enumerate(("n01", "n02")):
        save_image(f"tiny/train/{name}/images/{name}_0.png", pixels[number])
        Path(f"tiny/train/{name}/{name}_boxes.txt").write_text("0 0 1 1")
        save_image(f"tiny/val/images/val_{number}.png", pixels[2 + number])
    save_image("tiny/test/images/test_0.png", pixels[5])
    Path("tiny/val/val_annotations.txt").write_text("val_0.png\tn02\t0\nval_1.png\tn01\t0\n")
    data = load_data("tiny")
    assert_holds(data.train, COLOUR[:2], [0, 1])
    assert_holds(data.test, COLOUR[[3, 2]], [0, 1])


def test_npz_in_either_axis_order():
    for images in (COLOUR, COLOUR.transpose(0, 2, 3, 1)):
        np.savez("d.npz", x_train=images, y_train=LABELS[:, None], x_test=images, y_test=LABELS)
        assert_holds(load_data("d.npz").train, COLOUR)
    np.savez("d.npz", x=COLOUR, y_train=LABELS)
    with pytest.raises(QCompileError, match="lacks x_train, x_test, y_test; it has x, y_train"):
        load_data("d.npz")
    np.savez("d.npz", x_train=GREY, y_train=np.eye(6), x_test=GREY, y_test=LABELS)
    with pytest.raises(QCompileError, match="one class number"):
        load_data("d.npz")


def test_a_dataset_from_a_factory():
    Path("mine.py").write_text(
        "import torch\n"
        "def make(count: int = 10):\n"
        "    return torch.utils.data.TensorDataset(torch.ones(count, 7), torch.arange(count) % 3)\n"
    )
    data = load_data("mine.py:make:count=20")
    assert (len(data.train), len(data.test), data.train.shape) == (16, 4, (7,))
    assert len(data.classes) == 3 and not data.is_pixels


@pytest.mark.parametrize(
    ("spec", "message"),
    [("minst", "did you mean 'mnist'"), ("no/such", "no data at"), (".", "not in a known format")],
)
def test_unknown_data_is_refused(spec, message):
    with pytest.raises(QCompileError, match=message):
        load_data(spec)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serves the folder `served` on the loopback interface, and lists what was asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()

        def publish():
            sums = {
                f.name: hashlib.md5(f.read_bytes()).hexdigest() for f in Path().glob("served/*")
            }
            source = downloads.Source(f"http://127.0.0.1:{http.server_port}/", sums)
            monkeypatch.setitem(downloads.SOURCES, "mnist", source)
            return asked

        yield publish
        http.shutdown()


def test_a_named_data_set_downloads_once(server):
    idx_files("served", ".gz", encode=gzip.compress)
    asked = server()
    for _ in range(2):
        assert_holds(load_data("mnist").train, GREY[:, None])
    assert len(asked) == 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda f: f.write_bytes(b"x"), "does not match its checksum"), (Path.unlink, "404")],
)
def test_a_bad_download_leaves_no_cache(server, spoil, message):
    idx_files("served")
    server()
    spoil(Path("served/t10k-labels-idx1-ubyte"))
    with pytest.raises(QCompileError, match=message):
        load_data("mnist")
    assert not Path("cache").exists()


def test_an_archive_is_unpacked(server):
    Path("served").mkdir()
    batch = pickle.dumps({"data": COLOUR.reshape(6, -1), "fine_labels": LABELS.tolist()}, 2)
    with tarfile.open("served/set.tar.gz", "w:gz") as archive:
        for name in ("train", "test"):
            member = tarfile.TarInfo(f"cifar-100-python/{name}")
            member.size = len(batch)
            archive.addfile(member, io.BytesIO(batch))
    server()
    assert_holds(load_data("mnist").test, COLOUR)


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    whole, theirs = load_data("digits").train.whole, load_digits()
    assert (whole.samples[:, 0] == theirs.images).all() and (whole.labels == theirs.target).all()


def test_a_dataset_of_pillow_images_is_pixels():
    Path("mine.py").write_text(
        "from PIL import Image\n"
        "def make(): return [(Image.new('RGB', (5, 4), (255, 0, 51)), n % 2) for n in range(5)]"
    )
    data = load_data("mine.py:make")
    assert data.is_pixels and data.train.shape == (3, 4, 5)
    assert data.test.load(np.arange(1))[0][0, :, 0, 0] == pytest.approx([1, 0, 0.2])


@pytest.mark.parametrize(
    ("x_test", "message"),
    [
        (GREY, "x_test is uint8"),
        (GREY[:, 1:] / 255, r"x_test is \(6, 4, 4\)"),
        (GREY * np.nan, "not a finite number"),
    ],
)
def test_an_npz_is_checked_before_training(x_test, message):
    np.savez("d.npz", x_train=GREY / 255, y_train=LABELS, x_test=x_test, y_test=LABELS)
    with pytest.raises(QCompileError, match=message):
        load_data("d.npz")
