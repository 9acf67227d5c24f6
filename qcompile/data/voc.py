"""Pascal VOC: `Annotations/`, `JPEGImages/` and the splits' lists in `ImageSets/Main/`."""

import logging
from collections import Counter
from collections.abc import Iterable
from math import isfinite
from pathlib import Path, PureWindowsPath
from typing import Any

from lxml import etree

from qcompile.common.files import read_lines
from qcompile.data.base import Data, Reading
from qcompile.data.boxes import (
    COUNTED,
    DIFFICULT,
    Annotated,
    as_objects,
    assemble,
    is_set,
    stated_size,
)
from qcompile.data.listing import ROLES, clean_name, image_suffixes, list_images
from qcompile.data.splitting import warn_of_unused
from qcompile.errors import QCompileError

log = logging.getLogger(__name__)

_Object = tuple[list[float], str, int]


def recognises(path: Path) -> bool:
    return bool(_roots(path))


def load(path: Path, reading: Reading) -> Data:
    root, *others = _roots(path)
    if others:
        raise QCompileError(f"{path} holds several data sets; choose one, such as {root}")
    files = sorted((root / "Annotations").glob("[!.]*.[xX][mM][lL]"))
    annotations = {clean_name(file.stem): file for file in files}
    images = {clean_name(file.stem): file for file in list_images(root / "JPEGImages")}
    lists = _read_lists(root, set(annotations))
    if not lists:
        lists = [list(annotations)]
        unlisted = [image for stem, image in images.items() if stem not in annotations]
        warn_of_unused(unlisted, "they have no annotation")

    def read(stem: str) -> tuple[Path, tuple[float, float], list[_Object]]:
        annotation = annotations.get(stem, root / "Annotations" / f"{stem}.xml")
        return _read(annotation, images.get(stem, root / "JPEGImages" / f"{stem}.jpg"))

    splits = [list(map(read, stems)) for stems in lists]
    spelling = _usual_spellings(
        name for split in splits for _, _, objects in split for _, name, _ in objects
    )
    classes = sorted(set(spelling.values()))

    def numbered(image: Path, size: tuple[float, float], objects: list[_Object]) -> Annotated:
        return Annotated(
            image,
            size,
            as_objects(
                [[*box, classes.index(spelling[name]), kind] for box, name, kind in objects]
            ),
        )

    return assemble([[numbered(*entry) for entry in split] for split in splits], classes, reading)


def _roots(path: Path) -> list[Path]:
    folders = [path, *sorted(path.glob("*/")), *sorted(path.glob("VOCdevkit/*/"))]
    return [f for f in folders if (f / "Annotations").is_dir() and (f / "JPEGImages").is_dir()]


def _read_lists(root: Path, annotated: set[str]) -> list[list[str]]:
    """The stems of the training images, then of any for validation and for testing."""
    files = {f.stem.lower(): f for f in (root / "ImageSets" / "Main").glob("*.[tT][xX][tT]")}
    lists = {
        name: [_stem(line, annotated) for line in read_lines(files[name])]
        for name in (*ROLES, "trainval")
        if name in files
    }
    if lists.get("train") == [] and not lists.get("trainval"):
        raise QCompileError(f"{files['train']} lists no images")
    lists = {name: stems for name, stems in lists.items() if stems}
    if "test" in lists and annotated.isdisjoint(lists["test"]):  # as in the challenges
        log.warning("%s is not used: its images have no annotations", files["test"])
        del lists["test"]
    if "train" not in lists and "trainval" in lists:
        if "test" in lists:
            lists.pop("val", None)
        held_out = set(lists.get("val", ()))
        lists["train"] = [stem for stem in lists["trainval"] if stem not in held_out]
    return [lists[role] for role in ROLES if lists.get(role)]


def _usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """Labellers type both `car` and `Car`; each stands for the commoner. Letters stay apart."""
    usual: dict[str, str] = {}
    return {
        name: usual.setdefault(name.casefold() if len(name) > 1 else name, name)
        for name, _ in Counter(names).most_common()
    }


def _stem(line: str, annotated: set[str]) -> str:
    """Lists should hold bare stems, but tools also write file names and whole paths."""
    path = PureWindowsPath(clean_name(line))
    has_suffix = path.suffix.lower() in {".xml", *image_suffixes()} and path.name not in annotated
    return path.stem if has_suffix else path.name


def _read(path: Path, image: Path) -> tuple[Path, tuple[float, float], list[_Object]]:
    try:
        parser = etree.XMLParser(remove_comments=True, resolve_entities=False)
        document = etree.fromstring(path.read_bytes(), parser)
        size = stated_size(image, *(document.findtext(f"size/{s}") for s in ("width", "height")))
        objects = [_object(element) for element in document.findall("object")]
    except (OSError, etree.XMLSyntaxError, ValueError, LookupError) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error
    return image, size, objects


def _object(element: Any) -> _Object:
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
    difficult = is_set("difficult", element.findtext("difficult"))
    return box, clean_name(text("name")), DIFFICULT if difficult else COUNTED
