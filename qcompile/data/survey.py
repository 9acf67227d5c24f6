"""Looks over a data set's images to choose how to read them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from qcompile.data.images import Size, least_white_level, open_stored, upright_size

SURVEYED = 200


def sample_sizes(paths: Sequence[Path]) -> set[Size]:
    return set(map(upright_size, _sample(paths)))


def count_channels(paths: Sequence[Path]) -> int:
    """1 only if every single image is grey."""
    return 1 if all(Image.getmodebase(_mode(path)) == "L" for path in paths) else 3


def find_white_level(paths: Sequence[Path]) -> int | None:
    """One level for all the images of more than 8 bits, so that a dark one stays dark."""

    def brightest(path: Path) -> float:
        with open_stored(path) as image:
            return float(np.asarray(image).max()) if image.mode.startswith("I") else 0

    if not any(_mode(path).startswith("I") for path in _sample(paths)):
        return None
    return least_white_level(max(map(brightest, paths)))


def _mode(path: Path) -> str:
    with open_stored(path) as image:
        return image.mode


def _sample(paths: Sequence[Path]) -> Sequence[Path]:
    return paths[:: max(1, len(paths) // SURVEYED)]
