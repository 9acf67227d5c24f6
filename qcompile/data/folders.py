"""A folder for each class, with or without `train`, `val` and `test` above them."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np

from qcompile.common.files import read_lines
from qcompile.data import survey
from qcompile.data.base import Data, Reading, Split, shifted
from qcompile.data.images import read_image
from qcompile.data.listing import ROLES, clean_name, list_images, role_of, subfolders
from qcompile.data.splitting import split_off_test, warn_of_unused
from qcompile.errors import QCompileError
from qcompile.ir import Array

PHOTO_SIDE = 224
PHOTO_CENTRE = 0.875
SMALL_SIDE = 64
MOST_KEPT_BYTES = 256 << 20

Listing = dict[str, list[Path]]
"""Each class's images."""


class FileSplit(Split):
    """Images that are read as they are needed. Small ones are kept, if they all fit in memory."""

    def __init__(
        self,
        listing: Listing,
        classes: Sequence[str],
        shape: tuple[int, ...],
        centre: float,
        white_level: int | None,
    ) -> None:
        self.shape, self.centre, self.white_level = shape, centre, white_level
        self.paths = [path for name in sorted(listing) for path in listing[name]]
        numbers = [classes.index(name) for name in sorted(listing)]
        self.labels = np.repeat(numbers, [len(listing[name]) for name in sorted(listing)])
        self.is_small = min(shape[1:]) <= SMALL_SIDE
        self.keeps_images = self.is_small and len(self) * prod(shape) <= MOST_KEPT_BYTES
        self._kept: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        # Zooming into a small image would leave too little of it.
        zoom = None if self.is_small else crop
        images = np.stack([self._read(int(index), zoom) for index in indices])
        return shifted(images, crop) if crop and not zoom else images, self.labels[indices]

    def _read(self, index: int, zoom: np.random.Generator | None) -> Array:
        if index in self._kept:
            return np.divide(self._kept[index], 255, dtype=np.float32)
        image = read_image(self.paths[index], self.shape, self.centre, zoom, self.white_level)
        if self.keeps_images:
            self._kept[index] = (image * 255).round().astype(np.uint8)
        return image


def recognises(path: Path) -> bool:
    return any(map(list_images, subfolders(path)))


def load(root: Path, reading: Reading) -> Data:
    train, *held_out = _list_splits(root)
    classes, paths = sorted(train), _images(train)
    sizes = {(height, width) for width, height in survey.sample_sizes(paths)}
    channels, *sides = reading.shape or (0, *_default_sides(sizes))
    shape = (channels or survey.count_channels(paths), *sides)
    centre = reading.centre
    if centre is None:
        centre = PHOTO_CENTRE if min(sides) > SMALL_SIDE and sizes != {shape[1:]} else 1.0
    white_level = reading.white_level or survey.find_white_level(_images(train, *held_out))
    splits = [FileSplit(part, classes, shape, centre, white_level) for part in (train, *held_out)]
    data = Data.of_files(
        splits, classes, has_class_names=True, centre=centre, white_level=white_level
    )
    return data if held_out else split_off_test(data, splits[0].labels)


def _default_sides(sizes: set[tuple[int, int]]) -> tuple[int, int]:
    if len(sizes) == 1 and max(map(max, sizes)) <= PHOTO_SIDE:
        return next(iter(sizes))
    side = min(PHOTO_SIDE, int(np.median([min(size) for size in sizes])))
    return side, side


def _list_splits(root: Path) -> list[Listing]:
    """The training images, then any labelled ones for validation and for testing."""
    children = subfolders(root)
    # `train` is preferred to `train_old`.
    named = {role_of(c.name): c for c in sorted(children, key=lambda c: -len(c.name))}
    listings = {named[role]: _list_classes(named[role]) for role in ROLES if role in named}
    labelled = {folder: listing for folder, listing in listings.items() if listing}
    if not labelled:  # a folder named `train` may hold pictures of trains
        return _list_unsplit(root)
    for child in children:
        if child not in labelled:
            warn_of_unused(list_images(child), "they are not in SPLIT/CLASS/")
    for folder in labelled:
        warn_of_unused(list_images(folder, nested=False), "they are in no class's folder")
    (first, train), *others = labelled.items()
    held_out = (_match_classes(folder, listing, first, train) for folder, listing in others)
    return [train, *filter(None, held_out)]


def _list_unsplit(root: Path) -> list[Listing]:
    listing = _list_classes(root)
    if not listing or all(map(role_of, listing)):
        raise QCompileError(f"{root} has no folder for each class, such as train/CLASS/ or CLASS/")
    images, *others = listing.values()
    if not others and all(image.parent.parent != root for image in images):
        return _list_splits(root / images[0].relative_to(root).parts[0])  # an archive's top folder
    warn_of_unused(list_images(root, nested=False), "they are in no class's folder")
    return [listing]


def _list_classes(folder: Path) -> Listing:
    listing: Listing = {}
    annotations = folder / f"{folder.name}_annotations.txt"
    if annotations.is_file():  # TinyImageNet lists its validation labels instead of sorting files
        for line in read_lines(annotations):
            if len(fields := line.split()) < 2:
                raise QCompileError(f"{annotations}: expected a file and its class, got {line!r}")
            listing.setdefault(fields[1], []).append(folder / "images" / fields[0])
        return listing
    children = subfolders(folder)
    if [child.name for child in children] == [folder.name]:  # as archives often unpack
        return _list_classes(children[0])
    for child in children:
        if images := list_images(child):
            listing.setdefault(clean_name(child.name), []).extend(images)
    _check_spellings(folder, listing)
    return listing


def _check_spellings(folder: Path, listing: Listing) -> None:
    """`a` and `A` are two letters, but `cat` and `Cat` could be one class or two."""
    spellings: dict[str, str] = {}
    for name in listing:
        if (first := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
            raise QCompileError(
                f"{folder} has both {first} and {name}; merge them, or name them apart"
            )


def _match_classes(folder: Path, listing: Listing, train_folder: Path, train: Listing) -> Listing:
    """A held-out split under the training split's spellings; empty if it has no labels."""
    spellings = {name.casefold(): name for name in train}
    matched = {
        name if name in train else spellings.get(name.casefold(), name): images
        for name, images in listing.items()
    }
    unknown = [name for name in matched if name not in train]
    if len(unknown) == len(matched) == 1:  # such as test/unknown/ or test/images/
        warn_of_unused(_images(matched), f"{unknown[0]} is not a class, so they have no labels")
        return {}
    if unknown:
        raise QCompileError(
            f"{folder} has classes that {train_folder} lacks: {', '.join(unknown[:10])}; "
            "rename or remove them"
        )
    return matched


def _images(*listings: Listing) -> list[Path]:
    return [path for listing in listings for paths in listing.values() for path in paths]
