"""The C runtime fits a photo to the input as evaluation does."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qcompile
from qcompile import ir
from qcompile.data import Preprocess
from qcompile.ir import ops
from qcompile.runtime import ModuleError, load
from qcompile.tasks import ModelInfo, task_of
from qcompile.tasks.detection import Detector

PREPROCESS = Preprocess(centre=0.875)


def model_for(task, channels):
    x = ops.Input((channels, 24, 40))()
    metadata = {"preprocess": asdict(PREPROCESS), "task": task}
    outputs = [ops.Clip()(x)]
    if task == "detection":
        cells = ops.Resize(tuple(range(3)), tuple(range(5)))(x)
        outputs = [ops.Take(np.zeros(count, int))(cells) for count in (1, 4)]
        metadata["detector"] = asdict(Detector(1, (8,), (((8.0, 8.0),),)))
    return replace(ir.Graph.of([x], outputs), metadata=metadata)


@pytest.mark.parametrize(
    ("task", "channels"), [("classification", 3), ("segmentation", 1), ("detection", 3)]
)
def test_a_photo_of_any_size_gives_the_pixels_that_evaluation_sees(task, channels):
    graph, random = model_for(task, channels), np.random.default_rng(0)
    module = load(qcompile.build(graph))
    for size in [(24, 40), (5, 3), (1, 1), (333, 97), (61, 1901)]:
        photo = random.integers(0, 256, (*size, channels), np.uint8)
        Image.fromarray(photo.squeeze(2) if channels == 1 else photo).save("photo.png")
        expected = 255 * task_of(ModelInfo.of(graph)).read_photo(Path("photo.png"), PREPROCESS)
        # Both round after the first of two passes, which they need not take in the same order.
        errors = np.abs(module.fit_photo(photo) - expected.transpose(1, 2, 0))
        assert errors.max() < 2.01 and errors.mean() < 0.51
    with pytest.raises(ModuleError, match="at most 63 times"):
        module.fit_photo(np.zeros((3000, 3000, channels), np.uint8))
    with pytest.raises(ModuleError, match="whole rows of pixels"):
        module.fit_photo(np.zeros((0, 5, channels), np.uint8))
    with pytest.raises(ModuleError, match="expected a uint8 photo"):
        module.fit_photo(np.zeros((5, 5, 2), np.uint8))
