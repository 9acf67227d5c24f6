"""Boxes in a photo's own coordinates."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from qcompile.common.files import staged
from qcompile.data import Preprocess
from qcompile.data.images import letterbox, open_image
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.tasks.detection.detector import Detector

_COLOURS = ("#e6194b", "#0082c8", "#2e9e44", "#f58231", "#911eb4", "#008080", "#aa6e28", "#d12fc9")


def find_in_photo(
    predict: Callable[[Array], Any],
    shape: tuple[int, ...],
    metadata: Mapping[str, Any],
    path: Path,
    least_score: float,
) -> Array:
    """Rows of left, top, right, bottom, label and score, for the photo turned upright."""
    detector = Detector.stored_in(metadata)
    assert detector
    with open_image(path) as image:
        pixels, scale, _ = letterbox(image, shape)
        frame = image.width * scale[0], image.height * scale[1]
    outputs = predict(Preprocess.required(metadata)(pixels[None]))
    boxes = detector.boxes([output[0] for output in outputs], frame, least_score)
    boxes[:, :4] /= scale
    return boxes


def draw_boxes(photo: Path, boxes: Array, names: Sequence[str], out: Path) -> None:
    if out.suffix.lower() not in Image.registered_extensions():
        raise QCompileError(f"{out} is not the name of an image; end it in .png or .jpg")
    if out.resolve() == photo.resolve():
        raise QCompileError(f"{out} is the photo itself; choose another --draw")
    with open_image(photo) as image:
        canvas = image.convert("RGB")
    draw, line = ImageDraw.Draw(canvas), max(1, max(canvas.size) // 300)
    for *corners, label, score in boxes[::-1].tolist():
        colour, caption = _COLOURS[int(label) % len(_COLOURS)], f"{names[int(label)]} {score:.2f}"
        draw.rectangle(corners, outline=colour, width=line)
        draw.rectangle(draw.textbbox(corners[:2], caption, font_size=7 * line + 3), colour)
        draw.text(corners[:2], caption, "white", font_size=7 * line + 3)
    with staged(out) as draft:
        canvas.save(draft)
