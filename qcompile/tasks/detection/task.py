"""The detection task, for models whose metadata describes a `Detector`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from qcompile.codegen.interface import Interface, PyramidLevel
from qcompile.data import Preprocess
from qcompile.data.boxes import LABEL
from qcompile.data.images import fitted_size, letterbox, open_image, upright_size
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.tasks.base import Loss, ModelInfo, Request, Task
from qcompile.tasks.detection.detector import Detector
from qcompile.tasks.results import ARRAY_SUFFIXES, PALETTE, save_arrays, save_picture

Pair = tuple[Array, Array]
"""One image's boxes that were found, and its true objects."""


class Detection(Task):
    name = "detection"
    labels = "boxes"
    example_model = "a detector such as retinanet18"
    least_classes = 1
    result_suffixes = ARRAY_SUFFIXES
    can_draw = True

    def __init__(self, model: ModelInfo) -> None:
        super().__init__(model)
        detector = Detector.stored_in(model.metadata)
        if detector is None:
            raise QCompileError("the model's metadata does not describe its anchors")
        detector.check(model.input_shapes, model.output_shapes)
        self.detector = detector

    @classmethod
    def recognises(cls, model: ModelInfo) -> bool:
        return "detector" in model.metadata

    @property
    def class_count(self) -> int:
        return self.detector.classes

    def loss(self, label_smoothing: float) -> Loss:
        from qcompile.tasks.detection.focal import DetectionLoss

        return DetectionLoss(self.detector, self.model.output_shapes)

    def tally(self, outputs: Sequence[Array], labels: Array) -> list[Pair]:
        _, height, width = self.model.input_shapes[0]
        return [
            (self.detector.boxes(sample, (width, height)), objects[objects[:, LABEL] >= 0])
            for *sample, objects in zip(*outputs, labels, strict=True)
        ]

    def scores(self, tallies: Sequence[list[Pair]]) -> dict[str, float]:
        from qcompile.tasks.detection.precision import average_precision  # slow to import

        found, truth = zip(*(pair for batch in tallies for pair in batch), strict=True)
        return average_precision(found, truth)

    def c_interface(self, common: Interface) -> Interface:
        levels = map(PyramidLevel, self.detector.strides, map(np.array, self.detector.sizes))
        return replace(common, fit="letterbox", pyramid=tuple(levels))

    def read_photo(self, path: Path, preprocess: Preprocess) -> Array:
        with open_image(path, preprocess.white_level) as image:
            return preprocess(letterbox(image, self.model.input_shapes[0])[0][None])[0]

    def report(self, outputs: Sequence[Array], request: Request) -> list[str]:
        """Boxes are given in the upright photo's own pixels."""
        size = upright_size(request.photo)
        fitted = fitted_size(size, self.model.input_shapes[0])
        boxes = self.detector.boxes(outputs, (fitted[0], fitted[1]), request.least_score)
        boxes[:, :4] *= np.tile(size / fitted, 2)
        if request.out:
            save_arrays([boxes.astype(np.float32)], request.out)
        if request.drawing:
            with open_image(request.photo, request.preprocess.white_level) as image:
                save_picture(self._drawn_on(image, boxes), request.drawing)
        return [
            f"{self.class_name(int(label))} ({score:.1%}) at "
            + " ".join(f"{corner:.0f}" for corner in corners)
            for *corners, label, score in boxes.tolist()
        ] or ["nothing found"]

    def _drawn_on(self, photo: Image.Image, boxes: Array) -> Image.Image:
        canvas = photo.convert("RGB")
        draw, line = ImageDraw.Draw(canvas), max(1, max(canvas.size) // 300)
        for *corners, label, score in boxes[::-1].tolist():
            colour = tuple(PALETTE[int(label) % len(PALETTE)].tolist())
            caption = f"{self.class_name(int(label))} {score:.2f}"
            draw.rectangle(corners, outline=colour, width=line)
            draw.rectangle(draw.textbbox(corners[:2], caption, font_size=7 * line + 3), colour)
            draw.text(corners[:2], caption, "white", font_size=7 * line + 3)
        return canvas
