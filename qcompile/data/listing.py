"""Finds images in folders, and tells what a folder's name means."""

import mimetypes
import os
import re
import unicodedata
from functools import cache
from pathlib import Path
from typing import Literal

from PIL import Image, ImageFile, UnidentifiedImageError

from qcompile.errors import QCompileError

Role = Literal["train", "val", "test"]
ROLES: tuple[Role, ...] = ("train", "val", "test")

_ROLE_WORDS: dict[Role, str] = {
    "train": "train|training",
    "val": "val|valid|validate|validation|dev|eval|evaluation",
    "test": "test|testing",
}
_OTHER_IMAGE_SUFFIXES = {
    *(".heic", ".heif", ".jxl", ".svg", ".exr", ".dcm"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
}
"""Pictures that Pillow reads only with a plug-in, or not at all."""


def role_of(name: str) -> Role | None:
    """The split that a name such as `Train`, `validation`, `test_set` or `val2017` stands for."""
    for role, words in _ROLE_WORDS.items():
        if re.search(rf"(?<![a-z])({words})(set|data)?(?![a-z])", name.lower()):
            return role
    return None


def clean_name(name: str) -> str:
    """Without spaces round it, and with accents composed, since macOS stores them apart."""
    return unicodedata.normalize("NFC", name).strip()


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _visible_entries(folder) if entry.is_dir()]


def list_images(folder: Path, nested: bool = True) -> list[Path]:
    """The images in a folder and, if `nested`, in the folders within it, in order."""
    images = []
    for entry in _visible_entries(folder):
        path = folder / entry.name
        if not entry.is_dir():
            images += [path] if is_image(path) else []
        elif nested and not folder.resolve().is_relative_to(path.resolve()):  # a link's loop
            images += list_images(path)
    return images


def is_image(path: Path) -> bool:
    """Judged by its suffix or, where that says nothing, by its contents."""
    suffix = path.suffix.lower()
    if suffix in image_suffixes():
        return True
    if suffix in _OTHER_IMAGE_SUFFIXES:
        raise QCompileError(f"cannot read the image {path}: convert {suffix} files to JPEG or PNG")
    if not mimetypes.types_map.get(suffix, "image/").startswith("image/") or not path.is_file():
        return False
    try:
        with Image.open(path) as image:
            return not isinstance(image, ImageFile.StubImageFile)
    except (UnidentifiedImageError, ValueError):
        return False


@cache
def image_suffixes() -> frozenset[str]:
    """Those of the formats whose pixels Pillow can read."""
    formats = Image.registered_extensions()
    identified_only = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
    return frozenset(
        s for s, name in formats.items() if name in Image.OPEN.keys() - identified_only
    )


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """Without hidden files, or the folders that macOS and Synology add."""
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(visible, key=lambda entry: entry.name)
