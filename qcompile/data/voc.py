"""Pascal VOC: `Annotations/`, `JPEGImages/` and the splits' lists in `ImageSets/Main/`."""

import unicodedata
from collections.abc import Callable
from math import isfinite
from pathlib import Path
from xml.etree import ElementTree

from qcompile.data.base import Data
from qcompile.data.boxes import COUNTED, DIFFICULT, Annotated, as_objects, assemble
from qcompile.data.images import SUFFIXES, open_image
from qcompile.errors import QCompileError

_Object = tuple[list[float], str, int]


def recognises(path: Path) -> bool:
    return bool(_roots(path))


def load(path: Path, shape: tuple[int, ...] | None) -> Data:
    root, *others = _roots(path)
    if others:
        raise QCompileError(f"{path} holds several data sets; choose one, such as {root}")
    lists = {file.stem: file for file in (root / "ImageSets" / "Main").glob("*.txt")}
    names: list[str] = [name for name in ("train", "val", "test") if name in lists]
    if "train" not in names and {"trainval", "test"} <= lists.keys():
        names = ["trainval", "test"]
    if len(names) < 2 or not names[0].startswith("train"):
        raise QCompileError(f"{root} needs ImageSets/Main/train.txt, and val.txt or test.txt")

    annotation = _finder(root / "Annotations", [".xml"])
    image = _finder(root / "JPEGImages", [".jpg", *SUFFIXES])
    splits = [[_read(annotation(s), image(s)) for s in _stems(lists[name])] for name in names]
    classes = sorted(
        {name for split in splits for _, _, objects in split for _, name, _ in objects}
    )

    def numbered(image: Path, size: tuple[float, float], objects: list[_Object]) -> Annotated:
        return Annotated(
            image,
            size,
            as_objects([[*box, classes.index(name), kind] for box, name, kind in objects]),
        )

    return assemble([[numbered(*entry) for entry in split] for split in splits], classes, shape)


def _roots(path: Path) -> list[Path]:
    folders = [path, *sorted(path.glob("*/")), *sorted(path.glob("VOCdevkit/*/"))]
    return [f for f in folders if (f / "Annotations").is_dir() and (f / "JPEGImages").is_dir()]


def _finder(folder: Path, suffixes: list[str]) -> Callable[[str], Path]:
    """From a stem to its file, whatever the suffix's case; or to the file that is missing."""
    files = {_composed(f.stem): f for f in sorted(folder.glob("*")) if f.suffix.lower() in suffixes}
    return lambda stem: files.get(_composed(stem), folder / f"{stem}{suffixes[0]}")


def _stems(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise QCompileError(f"cannot read {path}: save it as UTF-8") from None


def _read(path: Path, image: Path) -> tuple[Path, tuple[float, float], list[_Object]]:
    try:
        document = ElementTree.parse(path).getroot()
        width, height = (
            float(document.findtext(f"size/{side}") or 0) for side in ("width", "height")
        )
        objects = [_object(element) for element in document.findall("object")]
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error
    if not (width and height) and image.is_file():  # some labelling tools leave the size at 0
        with open_image(image) as opened:
            width, height = opened.size
    return image, (width, height), objects


def _object(element: ElementTree.Element) -> _Object:
    def text(key: str) -> str:
        if not (found := (element.findtext(key) or "").strip()):
            raise ValueError(f"an object has no {key}")
        return found

    left, top, right, bottom = (
        float(text(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")
    )
    if not isfinite(left + top + right + bottom):
        raise ValueError("a box's corner is not a number")
    # Corners count from 1 and are both inside. Equal ones are a stray click, and stay empty.
    box = [left - (right > left), top - (bottom > top), right, bottom]
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return box, _composed(text("name")), DIFFICULT if difficult else COUNTED


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
