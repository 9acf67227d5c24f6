"""CIFAR-10 and CIFAR-100 in their official layouts, binary or Python."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from qcompile.data.base import ArraySplit, Data, numbered_classes
from qcompile.errors import QCompileError
from qcompile.ir import Array

_SHAPE, _PIXELS = (3, 32, 32), 3072
_CIFAR10_FILES = [f"data_batch_{number}" for number in range(1, 6)], ["test_batch"]
_CIFAR100_FILES = ["train"], ["test"]
_FIRST_FILES = ("data_batch_1", "data_batch_1.bin", "train", "train.bin")


class _ArraysOnly(pickle.Unpickler):
    """A pickle may name any function to call; these files need only NumPy's."""

    def find_class(self, module: str, name: str) -> Any:
        numpy = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype")
        if not numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def recognises(path: Path) -> bool:
    return _first_file(path) is not None


def load(root: Path) -> Data:
    first = _first_file(root)
    assert first
    folder, is_cifar100 = first.parent, first.stem == "train"

    def split(names: list[str]) -> ArraySplit:
        parts = [_read(folder / f"{name}{first.suffix}", is_cifar100) for name in names]
        images, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
        return ArraySplit(images, labels)

    train, test = map(split, _CIFAR100_FILES if is_cifar100 else _CIFAR10_FILES)
    classes = _class_names(folder) or numbered_classes(train.labels, test.labels)
    return Data(train, test, classes, augment=("crop", "flip"))


def _first_file(root: Path) -> Path | None:
    folders = [root, *sorted(root.glob("cifar-10*/"))]
    return next((f / name for f in folders for name in _FIRST_FILES if (f / name).is_file()), None)


def _read(path: Path, is_cifar100: bool) -> tuple[Array, Array]:
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, 1 + is_cifar100 + _PIXELS)
            return records[:, -_PIXELS:].reshape(-1, *_SHAPE), records[:, int(is_cifar100)]
        batch = _unpickle(path)
        labels = batch["fine_labels" if is_cifar100 else "labels"]
        return batch["data"].reshape(-1, *_SHAPE), np.array(labels)
    except (OSError, ValueError, KeyError) as error:
        raise QCompileError(f"{path} is not a whole CIFAR batch: {error}") from error


def _class_names(folder: Path) -> tuple[str, ...]:
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if (folder / name).is_file():
            return tuple((folder / name).read_text("utf-8-sig").split())
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        if (folder / name).is_file():
            return tuple(_unpickle(folder / name)[key])
    return ()


def _unpickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _ArraysOnly(file, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error
