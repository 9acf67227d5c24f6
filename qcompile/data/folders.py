"""Folders of images, `train/CLASS/*` with `val` or `test`, read as they are needed."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from qcompile.data.base import Data, Split, shifted
from qcompile.data.images import SUFFIXES, open_image, read_image
from qcompile.errors import QCompileError
from qcompile.ir import Array

PHOTO_SIDE = 224
PHOTO_CENTRE = 0.875
SMALL_SIDE = 64
SURVEYED = 200

Listing = dict[str, list[Path]]


class FileSplit(Split):
    def __init__(
        self, listing: Listing, classes: Sequence[str], shape: tuple[int, ...], centre: float
    ) -> None:
        self.shape, self.centre = shape, centre
        self.paths = [path for name in sorted(listing) for path in listing[name]]
        numbers = [classes.index(name) for name in sorted(listing)]
        self.labels = np.repeat(numbers, [len(listing[name]) for name in sorted(listing)])

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        # Zooming into a small image would leave too little of it.
        zoom = crop if min(self.shape[1:]) > SMALL_SIDE else None
        images = np.stack(
            [read_image(self.paths[i], self.shape, self.centre, zoom) for i in indices]
        )
        return shifted(images, crop) if crop and not zoom else images, self.labels[indices]


def recognises(path: Path) -> bool:
    return (path / "train").is_dir()


def load(root: Path, shape: tuple[int, ...] | None, centre: float | None) -> Data:
    """With both `val` and `test`, the first validates; alone, either is the test split."""
    train = _list_classes(root / "train")
    names = ("val", "valid", "validation", "test")
    held_out = [listing for name in names if (listing := _list_classes(root / name))]
    if not train or not held_out:
        raise QCompileError(
            f"{root} needs images in train/CLASS/, and in val/CLASS/ or test/CLASS/"
        )
    classes = sorted({name for listing in (train, *held_out) for name in listing})
    channels, sizes = _survey([path for paths in train.values() for path in paths])
    if shape is None:
        fits = len(sizes) == 1 and max(map(max, sizes)) <= PHOTO_SIDE
        side = min(PHOTO_SIDE, int(np.median([min(size) for size in sizes])))
        shape = (channels, *next(iter(sizes))) if fits else (channels, side, side)
    shape = (shape[0] or channels, *shape[1:])
    if centre is None:
        centre = PHOTO_CENTRE if min(shape[1:]) > SMALL_SIDE and sizes != {shape[1:]} else 1.0
    training, *others = (FileSplit(part, classes, shape, centre) for part in (train, *held_out))
    validation = others[0] if len(others) > 1 else None
    return Data(training, others[-1], tuple(classes), validation, ("crop", "flip"), centre=centre)


def _list_classes(folder: Path) -> Listing:
    annotations = folder / f"{folder.name}_annotations.txt"
    if annotations.is_file():  # TinyImageNet lists its validation labels instead of sorting files
        listing: Listing = {}
        for line in filter(str.strip, annotations.read_text("utf-8-sig").splitlines()):
            file, name, *_ = line.split()
            listing.setdefault(name, []).append(folder / "images" / file)
        return listing
    children = sorted(filter(_is_visible, folder.glob("*/")))
    if [child.name for child in children] == ["images"]:  # and its test images have no labels
        return {}
    # macOS stores accents decomposed, so one class could be spelt two ways.
    found = {unicodedata.normalize("NFC", child.name): _list_images(child) for child in children}
    return {name: paths for name, paths in found.items() if paths}


def _list_images(folder: Path) -> list[Path]:
    images = []
    for entry in sorted(filter(_is_visible, folder.iterdir())):
        if entry.suffix.lower() in SUFFIXES:
            images.append(entry)
        elif entry.is_dir():
            images += _list_images(entry)
    return images


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__MACOSX"))


def _survey(paths: list[Path]) -> tuple[int, set[tuple[int, int]]]:
    """The channels and the sizes of a sample of the images."""
    grey, sizes = True, set()
    for path in paths[:: max(1, len(paths) // SURVEYED)]:
        with open_image(path) as image:
            grey = grey and Image.getmodebase(image.mode) == "L"
            sizes.add((image.height, image.width))
    return 1 if grey else 3, sizes
