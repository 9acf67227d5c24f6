"""A class for each pixel. The model's first output is [classes, height, width] of scores.

The scores cover the whole image, at the input's resolution or a coarser one.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from qcompile.codegen.interface import Interface
from qcompile.data import Data, Preprocess
from qcompile.data.base import IGNORED
from qcompile.data.images import Size, check_takes_images, open_image, to_pixels, upright_size
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.tasks.base import Loss, ModelInfo, Request, Task
from qcompile.tasks.results import PALETTE, save_picture

CLASSES_SHOWN = 5
OVERLAY_OPACITY = 0.5


class Segmentation(Task):
    name = "segmentation"
    labels = "masks"
    example_model = "a model that scores each pixel, such as unet"
    result_suffixes = (".png",)
    can_draw = True

    @classmethod
    def accepts(cls, model: ModelInfo) -> bool:
        shape = model.output_shapes[0]
        return len(shape) == 3 and min(shape[1:]) > 1

    @classmethod
    def recognises(cls, model: ModelInfo) -> bool:
        is_map = len(model.output_shapes) == 1 and cls.accepts(model)
        return is_map and len(model.classes) == model.output_shapes[0][0]

    @property
    def class_count(self) -> int:
        return self.model.output_shapes[0][0]

    def metadata_from(self, data: Data) -> dict[str, Any]:
        return {"ignore_label": data.ignore_label}

    def loss(self, label_smoothing: float) -> Loss:
        """Cross-entropy, plus one minus a soft mIoU, without which small classes are given up."""
        import torch
        from torch.nn.functional import cross_entropy, interpolate

        def loss(outputs: Any, masks: Any) -> Any:
            scores = outputs[0].float().contiguous()
            masks = interpolate(masks[:, None].float(), scores.shape[2:], mode="nearest-exact")
            labelled = masks != IGNORED
            entropy = cross_entropy(
                scores,
                masks[:, 0].long(),
                ignore_index=IGNORED,
                reduction="sum",
                label_smoothing=label_smoothing,
            )
            true = masks == torch.arange(self.class_count, device=masks.device).view(-1, 1, 1)
            predicted = scores.softmax(1) * labelled
            found, said, actual = (x.sum((0, 2, 3)) for x in (predicted * true, predicted, true))
            missed = (1 - found / (said + actual - found).clamp(min=1)) * (actual > 0)
            # A batch may have no labelled pixel at all.
            pixels, classes = labelled.sum().clamp(min=1), (actual > 0).sum().clamp(min=1)
            return entropy / pixels + missed.sum() / classes

        return loss

    def tally(self, outputs: Sequence[Array], labels: Array) -> Array:
        """For each class: its pixels that were found, all said to be of it, and all that are."""
        size, labelled = (labels.shape[2], labels.shape[1]), labels != IGNORED
        predicted, true = _stretched(outputs[0].argmax(1), size)[labelled], labels[labelled]
        counted = true[predicted == true], predicted, true
        return np.stack([np.bincount(pixels, minlength=self.class_count) for pixels in counted])

    def scores(self, tallies: Sequence[Array]) -> dict[str, float]:
        """The mean is over the classes that occur in the masks or in the predictions."""
        found, predicted, true = np.sum(tallies, axis=0)
        if not true.any():
            raise QCompileError("the split has no labelled pixels to score against")
        union = predicted + true - found
        occurs = (union > 0) & (np.arange(len(union)) != self.model.metadata.get("ignore_label"))
        return {
            "miou": float((found[occurs] / union[occurs]).mean()),
            "pixel_accuracy": float(found.sum() / true.sum()),
        }

    def c_interface(self, common: Interface) -> Interface:
        return replace(common, fit="stretch")

    def read_photo(self, path: Path, preprocess: Preprocess) -> Array:
        check_takes_images(self.model.input_shapes[0], path)
        with open_image(path, preprocess.white_level) as image:
            return preprocess(to_pixels(image, self.model.input_shapes[0])[None])[0]

    def describe(self, outputs: Sequence[Array]) -> str:
        """The classes that cover most of the image."""
        best = outputs[0].argmax(0)
        shares = np.bincount(best.ravel()) / best.size
        largest = np.argsort(-shares, kind="stable")[:CLASSES_SHOWN].tolist()
        return ", ".join(f"{self.class_name(n)} ({shares[n]:.1%})" for n in largest if shares[n])

    def report(self, outputs: Sequence[Array], request: Request) -> list[str]:
        if request.out or request.drawing:
            mask = self._mask(outputs[0], upright_size(request.photo))
            if request.out:
                save_picture(mask, request.out)
            if request.drawing:
                with open_image(request.photo, request.preprocess.white_level) as image:
                    photo = image.convert("RGB")
                overlay = Image.blend(photo, mask.convert("RGB"), OVERLAY_OPACITY)
                save_picture(overlay, request.drawing)
        return [self.describe(outputs)]

    def _mask(self, scores: Array, size: Size) -> Image.Image:
        """A palette image, whose indices are the classes."""
        if self.class_count > len(PALETTE):
            raise QCompileError(f"a mask holds {len(PALETTE)} classes; save the scores as .npy")
        mask = Image.fromarray(_stretched(scores.argmax(0).astype(np.uint8), size))
        mask.putpalette(PALETTE.tobytes())
        return mask


def _stretched(labels: Array, size: Size) -> Array:
    """Maps of labels at another size, each pixel taking the label under its centre."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(labels.shape[-2:], size[::-1], strict=True)
    )
    return labels[..., rows, :][..., columns]
