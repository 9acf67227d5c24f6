"""Data sets, from a name, a path or a factory. Nothing here needs PyTorch."""

from dataclasses import replace
from pathlib import Path

from qcompile.common import specs
from qcompile.data import arrays, cifar, coco, downloads, folders, idx, voc
from qcompile.data.base import Data, Split
from qcompile.data.preprocess import Preprocess
from qcompile.errors import QCompileError, unknown_name

__all__ = ["Data", "Preprocess", "Split", "holds_boxes", "load_data"]


def load_data(spec: str, shape: tuple[int, ...] | None = None, centre: float | None = None) -> Data:
    """Image files are cut to their `centre` and brought to `shape`; 0 channels means their own."""
    if spec == "digits":
        return arrays.digits()
    if source := downloads.SOURCES.get(spec):
        data = _load_path(downloads.fetch(spec, source), shape, centre)
        return replace(data, classes=source.classes or data.classes)
    path = Path(spec).expanduser()
    if path.exists():
        return _load_path(path, shape, centre)
    if ":" in spec:
        return arrays.from_datasets(specs.create("data set", spec, {}))
    if len(path.parts) > 1 or path.suffix:
        raise QCompileError(f"there is no data at {path}")
    raise unknown_name("data set", spec, ["digits", *downloads.SOURCES])


def holds_boxes(spec: str) -> bool:
    path = Path(spec).expanduser()
    return voc.recognises(path) or coco.recognises(path)


def _load_path(path: Path, shape: tuple[int, ...] | None, centre: float | None) -> Data:
    if path.suffix.lower() == ".npz":
        return arrays.load_npz(path)
    if idx.recognises(path):
        return idx.load(path)
    if cifar.recognises(path):
        return cifar.load(path)
    if voc.recognises(path):
        return voc.load(path, shape)
    if coco.recognises(path):
        return coco.load(path, shape)
    if folders.recognises(path):
        return folders.load(path, shape, centre)
    raise QCompileError(
        f"{path} is not in a known format: expected IDX files, CIFAR batches, an .npz file, "
        "Pascal VOC, COCO JSON, or image folders train/CLASS/ with val/ or test/"
    )
