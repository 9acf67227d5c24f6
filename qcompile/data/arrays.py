"""Data that is already arrays: the UCI digits, `.npz` files and PyTorch data sets."""

import zipfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from qcompile.data.base import TEST_SHARE, ArraySplit, Data, Split, numbered_classes, shifted
from qcompile.data.images import to_pixels
from qcompile.errors import QCompileError
from qcompile.ir import Array

_KEYS = ("x_train", "y_train", "x_test", "y_test")


def digits() -> Data:
    """The 1,797 8x8 digits that ship with scikit-learn, a fifth of them held out."""
    # Importing scikit-learn to ask for this file would take longer than reading it many times.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), delimiter=",")
    whole = ArraySplit(rows[:, :-1].reshape(-1, 1, 8, 8), rows[:, -1], full_scale=16)
    return _split_off_test(whole, numbered_classes(whole.labels), is_pixels=True)


def load_npz(path: Path) -> Data:
    """`x_train`, `y_train`, `x_test` and `y_test`. Bytes are pixels; the rest is used as is."""
    try:
        with np.load(path) as file:
            if missing := [key for key in _KEYS if key not in file]:
                raise QCompileError(f"{path} lacks {', '.join(missing)}; it has {', '.join(file)}")
            x_train, y_train, x_test, y_test = (file[key] for key in _KEYS)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error
    is_pixels = x_train.dtype == np.uint8
    if is_pixels != (x_test.dtype == np.uint8):
        raise QCompileError(f"{path}: x_train is {x_train.dtype}, but x_test is {x_test.dtype}")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise QCompileError(f"{path}: x_train is {x_train.shape}, but x_test is {x_test.shape}")
    if not all(x.dtype.kind in "iufb" and np.isfinite(x).all() for x in (x_train, x_test)):
        raise QCompileError(f"{path}: a sample holds something that is not a finite number")
    train, test = (
        ArraySplit(_channels_first(x, is_pixels), _checked_labels(y, path), 255 if is_pixels else 1)
        for x, y in ((x_train, y_train), (x_test, y_test))
    )
    return Data(train, test, numbered_classes(train.labels, test.labels), is_pixels=is_pixels)


def _channels_first(samples: Array, is_pixels: bool) -> Array:
    if samples.ndim == 3 and is_pixels:
        return samples[:, None]
    if samples.ndim == 4 and samples.shape[3] in (1, 3) and samples.shape[1] not in (1, 3):
        return samples.transpose(0, 3, 1, 2)
    return samples


def _checked_labels(labels: Array, source: object) -> Array:
    numbers = labels.dtype.kind in "iufb" and labels.size == len(labels)
    if not (numbers and (labels >= 0).all() and (labels % 1 == 0).all()):
        raise QCompileError(f"{source}: each label must be one class number, from 0")
    return labels.reshape(-1)


class DatasetSplit(Split):
    """A PyTorch `Dataset` of (sample, label) pairs."""

    def __init__(self, dataset: Any) -> None:
        if (
            not hasattr(dataset, "__len__")
            or not hasattr(dataset, "__getitem__")
            or not len(dataset)
        ):
            raise QCompileError(f"expected a Dataset with samples, got {type(dataset).__name__}")
        self.dataset = dataset
        self.is_pixels = isinstance(dataset[0][0], Image.Image)
        self.shape = _as_floats(dataset[0][0]).shape

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        pairs = [self.dataset[index] for index in indices.tolist()]
        samples = np.stack([_as_floats(sample) for sample, _ in pairs])
        labels = np.array([int(label) for _, label in pairs])
        return shifted(samples, crop) if crop else samples, labels


def _as_floats(sample: Any) -> Array:
    """A Pillow image becomes pixels in [0, 1]; anything else is ready as it is."""
    if not isinstance(sample, Image.Image):
        return np.asarray(sample, np.float32)
    return to_pixels(sample, (1 if sample.mode == "L" else 3, sample.height, sample.width))


def from_datasets(made: Any) -> Data:
    """From what a factory returned: one `Dataset`, (train, test) or (train, validation, test)."""
    if isinstance(made, Data):
        return made
    splits = [DatasetSplit(part) for part in (made if isinstance(made, tuple) else [made])]
    names = getattr(splits[0].dataset, "classes", None)
    labels = (labels for split in splits for _, labels in split.batches(256))
    classes = tuple(map(str, names)) if names else numbered_classes(*labels)
    is_pixels = splits[0].is_pixels
    if len(splits) == 1:
        return _split_off_test(splits[0], classes, is_pixels)
    validation = splits[1] if splits[2:] else None
    return Data(splits[0], splits[-1], classes, validation, is_pixels=is_pixels)


def _split_off_test(whole: Split, classes: tuple[str, ...], is_pixels: bool) -> Data:
    parts = Data(whole, whole, classes).holding_out(TEST_SHARE)
    assert parts.validation
    return Data(parts.train, parts.validation, classes, is_pixels=is_pixels)
