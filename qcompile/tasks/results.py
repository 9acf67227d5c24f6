"""Writes the files that `run` makes, and tells them from files that it must not replace."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from PIL import ExifTags, Image

from qcompile.common.files import staged
from qcompile.errors import QCompileError
from qcompile.ir import Array

ARRAY_SUFFIXES = (".npy", ".npz")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")  # those that keep a tag
SOFTWARE = "qcompile"

_GOLDEN_ANGLE = 0.381966  # of a turn; it keeps neighbouring classes' hues far apart
PALETTE = np.array(
    [hsv_to_rgb((0.6 + n * _GOLDEN_ANGLE) % 1, 0.85, 220 - 50 * (n % 3)) for n in range(256)]
).astype(np.uint8)
"""A colour for each class."""


def save_arrays(arrays: Sequence[Array], path: Path) -> None:
    with staged(path) as draft, draft.open("wb") as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, *arrays)
        else:
            np.save(file, arrays[0])


def save_picture(picture: Image.Image, path: Path) -> None:
    """The picture is tagged, so that a later run may replace it."""
    tags = Image.Exif()
    tags[ExifTags.Base.Software] = SOFTWARE
    with staged(path) as draft:
        picture.save(draft, Image.registered_extensions()[path.suffix.lower()], exif=tags)


def check_replaceable(path: Path, input_shapes: Sequence[tuple[int, ...]]) -> None:
    """Refuse to write over a file that is not an earlier result, as `--out *.jpg` would."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        if path.suffix.lower() in ARRAY_SUFFIXES:
            is_result = _holds_results(path, input_shapes)
        else:
            with Image.open(path) as picture:
                is_result = picture.getexif().get(ExifTags.Base.Software) == SOFTWARE
    except (OSError, ValueError, EOFError, BadZipFile):
        is_result = False
    if not is_result:
        raise QCompileError(
            f"{path} exists, and may not be an earlier result; delete it, or choose another name"
        )


def _holds_results(path: Path, input_shapes: Sequence[tuple[int, ...]]) -> bool:
    """Arrays have no tag, so a result is any array of floats that the model could not take."""

    def is_result(array: Array) -> bool:
        is_input = not {array.shape, array.shape[1:]}.isdisjoint(input_shapes)
        return array.dtype == np.float32 and not is_input

    stored = np.load(path, mmap_mode="r")
    if isinstance(stored, np.ndarray):
        return is_result(stored)
    with stored:
        return all(name.startswith("arr_") and is_result(stored[name]) for name in stored)
