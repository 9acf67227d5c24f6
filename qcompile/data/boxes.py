"""Images labelled with objects, whichever format listed them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from qcompile.data import survey
from qcompile.data.base import Data, Reading, Split
from qcompile.data.images import letterbox, open_image, upright_size
from qcompile.data.splitting import split_off_test
from qcompile.errors import QCompileError
from qcompile.ir import Array

log = logging.getLogger(__name__)

LABEL, KIND = 4, 5
"""An object is a row: left, top, right, bottom, label and kind. A label of -1 pads a batch."""

COUNTED, CROWD, DIFFICULT = range(3)
LONGEST_SIDE, SIDE_MULTIPLE = 512, 32
MOST_ZOOM = 1.25


@dataclass(frozen=True)
class Annotated:
    path: Path
    size: tuple[float, float]  # the width and height that the objects' corners refer to
    objects: Array


class BoxSplit(Split):
    """Whole images in a grey frame. A label is the image's objects, in the frame's pixels."""

    def __init__(
        self, images: Sequence[Annotated], shape: tuple[int, ...], white_level: int | None
    ) -> None:
        self.images, self.shape, self.white_level = images, shape, white_level
        self.paths = [entry.path for entry in images]

    def __len__(self) -> int:
        return len(self.images)

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        pairs = [self._load(self.images[index], crop) for index in indices]
        labels = np.full((len(pairs), max(len(objects) for _, objects in pairs), 6), -1, np.float32)
        for row, (_, objects) in zip(labels, pairs, strict=True):
            row[: len(objects)] = objects
        return np.stack([pixels for pixels, _ in pairs]), labels

    def flip(self, samples: Array, labels: Array, chosen: Array) -> None:
        super().flip(samples, labels, chosen)
        labels[chosen, :, 0:3:2] = self.shape[2] - labels[chosen][..., 2::-2]

    def renumber(self, labels: Array, numbers: Array) -> Array:
        objects = labels.copy()
        objects[..., LABEL] = super().renumber(labels[..., LABEL].astype(int), numbers)
        return objects

    def _load(self, entry: Annotated, crop: np.random.Generator | None) -> tuple[Array, Array]:
        zoom = MOST_ZOOM ** crop.uniform(-1, 1) if crop else 1.0
        place = (crop.random(), crop.random()) if crop else (0.0, 0.0)
        with open_image(entry.path, self.white_level) as image:
            stated = np.array(image.size) / entry.size
            if max(stated) > 1.05 * min(stated):
                raise QCompileError(
                    f"{entry.path} is {image.width}x{image.height} once upright, but was "
                    f"annotated as {entry.size[0]:g}x{entry.size[1]:g}"
                )
            pixels, scale, shift = letterbox(image, self.shape, zoom, place)
        objects = entry.objects.copy()
        objects[:, :4] = objects[:, :4] * np.tile(stated, 2) * scale + shift
        return pixels, _clipped_to(objects, (self.shape[2], self.shape[1]))


def assemble(splits: Sequence[list[Annotated]], classes: Sequence[str], reading: Reading) -> Data:
    """From the training images, then any for validation and for testing."""
    everything = [entry for split in splits for entry in split]
    if missing := [entry.path for entry in everything if not entry.path.is_file()]:
        more = f", and so are {len(missing) - 1} more" if missing[1:] else ""
        raise QCompileError(f"the image {missing[0]} is missing{more}")
    if not all(splits) or not classes:
        raise QCompileError("each split needs an image, and the data set a class")
    shape = reading.shape
    if shape is None:
        size = np.median([entry.size for entry in splits[0]], axis=0)
        width, height = np.ceil(size * min(1, LONGEST_SIDE / size.max()) / SIDE_MULTIPLE)
        shape = 3, int(height) * SIDE_MULTIPLE, int(width) * SIDE_MULTIPLE
    _report_repairs(everything)
    shape = (shape[0] or 3, *shape[1:])
    white_level = reading.white_level or survey.find_white_level([e.path for e in everything])
    repaired = [
        [replace(e, objects=_clipped_to(e.objects, e.size)) for e in split] for split in splits
    ]
    data = Data.of_files(
        [BoxSplit(split, shape, white_level) for split in repaired],
        classes,
        task="detection",
        white_level=white_level,
    )
    return data if splits[1:] else split_off_test(data)


def stated_size(image: Path, width: Any, height: Any) -> tuple[float, float]:
    """The size in an annotation, or the image's own where a labelling tool left that out or 0."""
    size = float(width or 0), float(height or 0)
    if not (np.isfinite(size).all() and min(size) >= 0):
        raise ValueError(f"the size of {image.name} is {width} by {height}")
    return upright_size(image) if not all(size) and image.is_file() else size


def is_set(name: str, flag: object) -> bool:
    """A flag as tools write it: a number or a truth value, maybe as text, or absent."""
    text = "" if flag is None else str(flag).strip().lower()
    if text in ("1", "1.0", "true", "yes"):
        return True
    if text in ("", "0", "0.0", "false", "no", "unspecified"):
        return False
    raise ValueError(f"{name} is {flag!r}, not 0 or 1")


def as_objects(rows: Sequence[Sequence[float]]) -> Array:
    objects = np.array(rows, np.float32).reshape(len(rows), 6)
    if not np.isfinite(objects).all():
        raise ValueError("a box's corner is not a number")
    return objects


def _clipped_to(objects: Array, size: tuple[float, float]) -> Array:
    """The objects cut to a frame of `size`, without those that have no area in it."""
    clipped = objects.copy()
    clipped[:, :4] = objects[:, :4].clip(0, np.tile(size, 2))
    return clipped[(clipped[:, 2:4] > clipped[:, :2]).all(1)]


def _report_repairs(images: Sequence[Annotated]) -> None:
    dropped = clipped = 0
    for entry in images:
        kept = _clipped_to(entry.objects, entry.size)
        dropped += len(entry.objects) - len(kept)
        clipped += len(kept) - int((kept[:, None] == entry.objects).all(2).any(1).sum())
    if dropped or clipped:
        log.warning(
            "boxes: %d dropped for having no area, %d clipped to their image", dropped, clipped
        )
