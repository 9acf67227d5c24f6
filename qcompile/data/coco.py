"""COCO JSON: a file for each split, in `annotations/`, in the split's folder or beside it."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

from qcompile.data.base import Data
from qcompile.data.boxes import COUNTED, CROWD, Annotated, as_objects, assemble
from qcompile.errors import QCompileError

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_", ".")


def recognises(path: Path) -> bool:
    # A folder of classes may keep notes of its own in JSON.
    return any(b'"annotations"' in file.read_bytes() for file in _files(path, "train")[:1])


def load(root: Path, shape: tuple[int, ...] | None) -> Data:
    paths = []
    for split in ("train", "val", "test"):
        found = _files(root, split)
        if found[1:]:
            raise QCompileError(
                f"{root} has several {split} files: {', '.join(f.name for f in found)}"
            )
        paths += found
    if len(paths) < 2:
        raise QCompileError(f"{root} has annotations for train, but none for val or test")
    classes: list[str] = []
    return assemble([_read(root, path, classes) for path in paths], classes, shape)


def _files(root: Path, split: str) -> list[Path]:
    named = re.compile(rf"(?<![a-z]){split}(id|idation)?(?![a-z])")
    return [
        path
        for pattern in ("*", "*/*")
        for path in sorted(root.glob(f"{pattern}.[jJ][sS][oO][nN]"))
        if named.search(str(path.relative_to(root)).lower())
        and not path.name.startswith(_OTHER_TASKS)
    ]


def _read(root: Path, path: Path, classes: list[str]) -> list[Annotated]:
    """Categories are known by name, since ids have gaps; new ones are added to `classes`."""
    try:
        document = json.loads(path.read_bytes())
        labels = {}
        for category in sorted(document["categories"], key=lambda category: category["id"]):
            label = unicodedata.normalize("NFC", str(category["name"])).strip()
            if category["name"] is None or not label:
                raise ValueError(f"category {category['id']} has no name")
            if label not in classes:
                classes.append(label)
            labels[category["id"]] = classes.index(label)
        rows: dict[Any, list[list[float]]] = {image["id"]: [] for image in document["images"]}
        for entry in document["annotations"]:
            if entry["image_id"] not in rows or entry["category_id"] not in labels:
                raise ValueError(
                    f"annotation {entry.get('id')} names an unlisted image or category"
                )
            x, y, width, height = map(float, entry["bbox"])
            kind = CROWD if entry.get("iscrowd") else COUNTED
            rows[entry["image_id"]].append(
                [x, y, x + width, y + height, labels[entry["category_id"]], kind]
            )
        names = [image["file_name"].replace("\\", "/") for image in document["images"]]
        folder = _image_folder(root, path, names)
        return [
            Annotated(
                folder / name,
                (float(image["width"]), float(image["height"])),
                as_objects(rows[image["id"]]),
            )
            for name, image in zip(names, document["images"], strict=True)
        ]
    except KeyError as error:
        raise QCompileError(f"{path} is not COCO JSON: it lacks the key {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error


def _image_folder(root: Path, path: Path, names: list[str]) -> Path:
    split = path.stem.removeprefix("instances_")
    folders = [
        root / split,
        root / "images" / split,
        path.parent / "images",
        root / "images",
        path.parent,
        root,
    ]
    return max(
        folders, key=lambda f: (sum((f / name).is_file() for name in names[:20]), f.is_dir())
    )
