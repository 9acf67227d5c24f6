"""Reads image files as a model needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from qcompile.errors import QCompileError
from qcompile.ir import Array

WHITE_LEVELS = (255, 1023, 4095, 65535)
"""The value of white at each depth that cameras and scanners store in 16-bit files."""

FLOAT_OVERSHOOT = 0.1  # resampling leaves floats a little outside their range
NEARLY_BLACK, NEARLY_WHITE = 16, 224
DECODING_MARGIN = 3  # a large JPEG is decoded at no less than this many times the size needed

Size = tuple[int, int]  # width and height
Box = tuple[float, float, float, float]  # left, top, right and bottom


@contextmanager
def open_stored(path: Path) -> Iterator[Image.Image]:
    """The image as it is stored; only its header is read until its pixels are used."""
    try:
        with Image.open(path) as stored:
            yield stored
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise QCompileError(f"cannot read the image {path}: {error}") from error


@contextmanager
def open_image(
    path: Path, white_level: int | None = None, least_side: int | None = None
) -> Iterator[Image.Image]:
    """The image upright and opaque, with 8 bits a channel.

    `white_level` is the value of white in files of more than 8 bits; by default, the least of
    `WHITE_LEVELS` that holds this image. With `least_side`, a much larger JPEG may come back
    reduced, which is quicker.
    """
    with open_stored(path) as image:
        if least_side:
            image.draft(None, (DECODING_MARGIN * least_side,) * 2)
        _check_colour_depth(image)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            yield _to_eight_bits(np.asarray(image), white_level)
        else:
            yield _on_background(image) if image.has_transparency_data else image


def upright_size(path: Path) -> Size:
    with open_stored(path) as image:
        is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_on_its_side else image.size


def least_white_level(brightest: float) -> int:
    return next((level for level in WHITE_LEVELS if brightest <= level), WHITE_LEVELS[-1])


def _to_eight_bits(values: Array, white_level: int | None) -> Image.Image:
    low, high = float(values.min()), float(values.max())
    is_float = values.dtype.kind == "f"
    if is_float and high < NEARLY_BLACK:
        white = 1
    else:
        white = least_white_level(high) if is_float or not white_level else white_level
    slack = FLOAT_OVERSHOOT * white if is_float else 0
    if not -slack <= low <= high <= white + slack:
        raise ValueError(
            f"its values run from {low:g} to {high:g}, outside 0 to {white}; save it with 8 bits"
        )
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _check_colour_depth(image: Image.Image) -> None:
    """Pillow keeps only the high byte of 16-bit colour, which is nearly empty for 12-bit data."""
    is_deep_colour = image.mode.startswith("RGB") and ";16" in str(getattr(image, "tile", ""))
    if is_deep_colour and image.format != "BMP":
        brightest = np.asarray(image)[..., :3].max()
        if brightest < NEARLY_BLACK:
            raise ValueError("its colours use at most 12 of their 16 bits; save it with 8 bits")


def _on_background(image: Image.Image) -> Image.Image:
    """The image over white, as a viewer shows it, or over black if white would hide all of it."""
    layer = image.convert("RGBA")
    alpha = np.asarray(layer.getchannel("A"))
    if alpha.min() == alpha.max():  # such a channel is padding, and outlines nothing
        return layer
    is_white = np.asarray(layer)[alpha > 0, :3].min() >= NEARLY_WHITE
    background = Image.new("RGBA", layer.size, "black" if is_white else "white")
    return Image.alpha_composite(background, layer)


def check_takes_images(shape: tuple[int, ...], path: Path) -> None:
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise QCompileError(f"{path} is an image, but the model takes samples of shape {shape}")


def read_image(
    path: Path,
    shape: tuple[int, ...],
    centre: float = 1.0,
    crop: np.random.Generator | None = None,
    white_level: int | None = None,
) -> Array:
    """The image's middle, or with `crop` a random part, as float32 `shape` in [0, 1]."""
    check_takes_images(shape, path)
    with open_image(path, white_level, least_side=max(shape[1:])) as image:
        box = _random_box(image.size, crop) if crop else _middle_box(image.size, shape, centre)
        return to_pixels(image, shape, box)


def to_pixels(image: Image.Image, shape: tuple[int, ...], box: Box | None = None) -> Array:
    """The image, or a box of it, stretched to float32 `shape` in [0, 1]."""
    channels, height, width = shape
    mode = "L" if channels == 1 else "RGB"
    converted = image if image.mode == mode else image.convert(mode)
    resized = converted.resize((width, height), Image.Resampling.BICUBIC, box)
    planes = np.stack([np.asarray(plane) for plane in resized.split()])
    return np.divide(planes, 255, dtype=np.float32)


def fitted_size(size: Size, shape: tuple[int, ...], zoom: float = 1.0) -> Array:
    """The width and height at which an image just fits `shape`, times `zoom`."""
    frame, sides = np.array(shape[:0:-1]), np.array(size)
    return np.maximum(1, (sides * (frame / sides).min() * zoom).round()).astype(int)


def letterbox(
    image: Image.Image,
    shape: tuple[int, ...],
    zoom: float = 1.0,
    place: tuple[float, float] = (0, 0),
) -> tuple[Array, Array, Array]:
    """The whole image in a grey frame, and the scale and shift that take its corners there.

    At a `zoom` of 1 it just fits. `place` is the share of the spare room to its left and above it.
    """
    frame, scaled = np.array(shape[:0:-1]), fitted_size(image.size, shape, zoom)
    shift = ((frame - scaled) * place).astype(int)
    pixels = to_pixels(image, (shape[0], scaled[1], scaled[0]))
    (x0, y0), (x1, y1) = np.maximum(shift, 0), np.minimum(shift + scaled, frame)
    framed = np.full(shape, 0.5, np.float32)
    framed[:, y0:y1, x0:x1] = pixels[
        :, y0 - shift[1] : y1 - shift[1], x0 - shift[0] : x1 - shift[0]
    ]
    return framed, np.tile(scaled / image.size, 2), np.tile(shift, 2)


def _middle_box(size: Size, shape: tuple[int, ...], centre: float) -> Box:
    zoom = centre * min(size[0] / shape[2], size[1] / shape[1])
    left, top = (max(0, size[0] - zoom * shape[2]) / 2, max(0, size[1] - zoom * shape[1]) / 2)
    return left, top, size[0] - left, size[1] - top


def _random_box(size: Size, random: np.random.Generator) -> Box:
    area = size[0] * size[1] * random.uniform(0.08, 1)
    aspect = (4 / 3) ** random.uniform(-1, 1)
    width, height = min(size[0], (area * aspect) ** 0.5), min(size[1], (area / aspect) ** 0.5)
    left, top = random.uniform(0, size[0] - width), random.uniform(0, size[1] - height)
    return left, top, min(size[0], left + width), min(size[1], top + height)
