"""Data sets, from a name, a path or a factory. Nothing here needs PyTorch.

The formats' readers are imported when data is loaded, so that `qcompile run` starts without them.
"""

from dataclasses import replace
from pathlib import Path

from qcompile.data.base import Data, Reading, Split
from qcompile.data.preprocess import Preprocess
from qcompile.errors import QCompileError, unknown_name

__all__ = ["Data", "Preprocess", "Split", "labels_whole_images", "load_data"]


def load_data(
    spec: str,
    shape: tuple[int, ...] | None = None,
    centre: float | None = None,
    *,
    white_level: int | None = None,
    ignore_label: int | None = None,
) -> Data:
    """Image files are cut to their `centre` and brought to `shape`; 0 channels means their own.

    `white_level` is the value of white in images of more than 8 bits, and `ignore_label` the value
    in masks that means unlabelled. Whatever is None is chosen to suit the data.
    """
    from qcompile.common import specs
    from qcompile.data import arrays, downloads

    reading = Reading(shape, centre, white_level, ignore_label)
    if spec == "digits":
        return arrays.digits()
    if source := downloads.SOURCES.get(spec):
        data = _load_path(downloads.fetch(spec, source), reading)
        return replace(data, classes=source.classes or data.classes)
    path = Path(spec).expanduser()
    if path.exists():
        return _load_path(path, reading)
    if ":" in spec:
        return arrays.from_datasets(specs.create("data set", spec, {}))
    if len(path.parts) > 1 or path.suffix:
        raise QCompileError(f"there is no data at {path}")
    raise unknown_name("data set", spec, ["digits", *downloads.SOURCES])


def labels_whole_images(spec: str) -> bool:
    """False for boxes and masks, whose images should not be cut to a classifier's size."""
    from qcompile.data import coco, masks, voc

    path = Path(spec).expanduser()
    return not any(layout.recognises(path) for layout in (voc, coco, masks))


def _load_path(path: Path, reading: Reading) -> Data:
    from qcompile.data import arrays, cifar, coco, folders, idx, masks, voc

    if path.suffix.lower() == ".npz":
        return arrays.load_npz(path)
    for layout in (idx, cifar):
        if layout.recognises(path):
            return layout.load(path)
    for layout in (voc, coco, masks, folders):
        if layout.recognises(path):
            return layout.load(path, reading)
    raise QCompileError(
        f"{path} is not in a known format: expected a folder of images for each class, images "
        "with masks, Pascal VOC, COCO JSON, IDX files, CIFAR batches or an .npz file"
    )
