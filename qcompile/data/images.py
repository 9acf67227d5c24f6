"""Reads image files as a model needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from qcompile.errors import QCompileError
from qcompile.ir import Array

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".pgm", ".ppm", ".tif", ".tiff", ".webp"}
Box = tuple[float, float, float, float]


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """The image, upright and with 8 bits a channel."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise QCompileError(f"cannot read the image {path}: {error}") from error


def read_image(
    path: Path, shape: tuple[int, ...], centre: float = 1.0, crop: np.random.Generator | None = None
) -> Array:
    """The image's middle, or with `crop` a random part, as float32 `shape` in [0, 1]."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise QCompileError(f"{path} is an image, but the model takes samples of shape {shape}")
    with open_image(path) as image:
        box = _random_box(image.size, crop) if crop else _middle_box(image.size, shape, centre)
        return to_pixels(image, shape, box)


def to_pixels(image: Image.Image, shape: tuple[int, ...], box: Box | None = None) -> Array:
    channels, height, width = shape
    colour = image.convert("RGBA") if image.mode == "P" else image
    resized = colour.convert("L" if channels == 1 else "RGB").resize(
        (width, height), Image.Resampling.BICUBIC, box
    )
    pixels = np.asarray(resized, np.float32).reshape(height, width, channels)
    return pixels.transpose(2, 0, 1) / np.float32(255)


def letterbox(
    image: Image.Image,
    shape: tuple[int, ...],
    zoom: float = 1.0,
    place: tuple[float, float] = (0, 0),
) -> tuple[Array, Array, Array]:
    """The whole image in a grey frame, and the scale and shift that take its corners there.

    At a `zoom` of 1 it just fits. `place` is the share of the spare room to its left and above it.
    """
    frame, size = np.array(shape[:0:-1]), np.array(image.size)
    scaled = np.maximum(1, (size * (frame / size).min() * zoom).round()).astype(int)
    shift = ((frame - scaled) * place).astype(int)
    pixels = to_pixels(image, (shape[0], scaled[1], scaled[0]))
    (x0, y0), (x1, y1) = np.maximum(shift, 0), np.minimum(shift + scaled, frame)
    framed = np.full(shape, 0.5, np.float32)
    framed[:, y0:y1, x0:x1] = pixels[
        :, y0 - shift[1] : y1 - shift[1], x0 - shift[0] : x1 - shift[0]
    ]
    return framed, np.tile(scaled / size, 2), np.tile(shift, 2)


def _middle_box(size: tuple[int, int], shape: tuple[int, ...], centre: float) -> Box:
    zoom = centre * min(size[0] / shape[2], size[1] / shape[1])
    left, top = (max(0, size[0] - zoom * shape[2]) / 2, max(0, size[1] - zoom * shape[1]) / 2)
    return left, top, size[0] - left, size[1] - top


def _random_box(size: tuple[int, int], random: np.random.Generator) -> Box:
    area = size[0] * size[1] * random.uniform(0.08, 1)
    aspect = (4 / 3) ** random.uniform(-1, 1)
    width, height = min(size[0], (area * aspect) ** 0.5), min(size[1], (area / aspect) ** 0.5)
    left, top = random.uniform(0, size[0] - width), random.uniform(0, size[1] - height)
    return left, top, min(size[0], left + width), min(size[1], top + height)
