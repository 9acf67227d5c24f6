"""COCO JSON: a file for each split, in `annotations/`, in the split's folder or beside it."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from qcompile.data.base import Data, Reading
from qcompile.data.boxes import COUNTED, CROWD, Annotated, as_objects, assemble, is_set, stated_size
from qcompile.data.listing import ROLES, clean_name, role_of
from qcompile.errors import QCompileError

log = logging.getLogger(__name__)

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_", ".")
_PROBED_IMAGES = 20
_PROBED_FILES = 3

Document = dict[str, Any]


def recognises(path: Path) -> bool:
    # A folder of classes may keep notes of its own in JSON.
    files = _split_files(path)
    probed = [file for found in files.values() for file in found[:_PROBED_FILES]]
    return any(map(_is_coco, probed))


def load(root: Path, reading: Reading) -> Data:
    documents: dict[Path, Document] = {}
    for split, found in _split_files(root).items():
        path, *others = found if len(found) == 1 else list(filter(_is_coco, found)) or found
        if others:
            listed = ", ".join(file.name for file in (path, *others))
            raise QCompileError(f"{root} has several {split} files: {listed}")
        with _explained(path):
            document = json.loads(path.read_bytes())
            if split == "test" and documents and not document.get("annotations"):
                log.warning("%s is not used: it has no annotations", path)
            else:
                documents[path] = document
    names = {path: _category_names(path, documents) for path in documents}
    classes = list(dict.fromkeys(name for each in names.values() for name in each.values()))
    splits = [
        _read(root, path, document, {key: classes.index(n) for key, n in names[path].items()})
        for path, document in documents.items()
    ]
    if "trainval" in next(iter(documents)).name.lower():  # it includes any validation images
        held_out = {entry.path for split in splits[1:] for entry in split}
        splits[0] = [entry for entry in splits[0] if entry.path not in held_out] or splits[0]
    return assemble(splits, classes, reading)


def _is_coco(path: Path) -> bool:
    contents = path.read_bytes()
    return b'"annotations"' in contents and b'"images"' in contents


def _split_files(root: Path) -> dict[str, list[Path]]:
    """The candidates for each split in order, or for the whole if no name speaks of a split."""
    found: dict[str | None, list[Path]] = {}
    for pattern in ("*", "*/*"):
        for path in sorted(root.glob(f"{pattern}.[jJ][sS][oO][nN]")):
            if not path.name.startswith(_OTHER_TASKS):
                name = str(path.relative_to(root)).lower()
                is_both = re.search(r"train[-_]?val", path.name.lower())
                found.setdefault("trainval" if is_both else role_of(name), []).append(path)
    if "train" not in found and "trainval" in found:
        found["train"] = found["trainval"]
    splits: dict[str, list[Path]] = {role: found[role] for role in ROLES if role in found}
    return splits or ({"annotation": found[None]} if None in found else {})


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise QCompileError(f"{path} is not COCO JSON: it lacks the key {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error


def _category_names(path: Path, documents: dict[Path, Document]) -> dict[int, str]:
    """Each category's class, by id. Classes are known by name, since ids differ between files.

    Two categories of one name are told apart by their ids, unless only one has objects.
    """
    with _explained(path):
        names: dict[int, str] = {}
        for category in sorted(documents[path]["categories"], key=lambda c: int(c["id"])):
            if category["name"] is None or not (name := clean_name(str(category["name"]))):
                raise ValueError(f"category {category['id']} has no name")
            if names.setdefault(int(category["id"]), name) != name:
                raise ValueError(f"two categories have the id {category['id']}")
        if len(set(names.values())) == len(names):
            return names
        used = {int(a["category_id"]) for d in documents.values() for a in d["annotations"]}
    counts = Counter(name for key, name in names.items() if key in used)
    return {key: f"{name} ({key})" if counts[name] > 1 else name for key, name in names.items()}


def _read(root: Path, path: Path, document: Document, labels: dict[int, int]) -> list[Annotated]:
    with _explained(path):
        images = document["images"]
        rows: dict[str, list[list[float]]] = {str(image["id"]): [] for image in images}
        if len(rows) < len(images):
            [(repeated, _)] = Counter(str(image["id"]) for image in images).most_common(1)
            raise ValueError(f"two images have the id {repeated}")
        for entry in document["annotations"]:
            image_id, category = str(entry["image_id"]), int(entry["category_id"])
            if image_id not in rows or category not in labels:
                raise ValueError(
                    f"annotation {entry.get('id')} names an unlisted image or category"
                )
            x, y, width, height = map(float, entry["bbox"])
            kind = CROWD if is_set("iscrowd", entry.get("iscrowd")) else COUNTED
            rows[image_id].append([x, y, x + width, y + height, labels[category], kind])
        files = _locate(root, path, [image["file_name"] for image in images])
        return [
            Annotated(
                file,
                stated_size(file, image.get("width"), image.get("height")),
                as_objects(rows[str(image["id"])]),
            )
            for file, image in zip(files, images, strict=True)
        ]


def _locate(root: Path, path: Path, names: Sequence[str]) -> list[Path]:
    """The images' files. A name may start with folders that only its author's machine had."""
    split = path.stem.removeprefix("instances_")
    likely = (split, f"images/{split}", path.parent.relative_to(root) / "images", "images")
    folders = [*(root / folder for folder in likely), path.parent, root]
    folders += [folder for pattern in ("*/", "images/*/") for folder in sorted(root.glob(pattern))]
    parts = [PureWindowsPath(name.strip()).parts for name in names]

    def files(folder: Path, dropped: int, count: int | None = None) -> list[Path]:
        kept = (each[min(dropped, len(each) - 1) :] for each in parts[:count])
        return [folder.joinpath(*(part.replace("\\", "/") for part in each)) for each in kept]

    def merit(choice: tuple[Path, int]) -> tuple[int, bool]:
        return sum(file.is_file() for file in files(*choice, _PROBED_IMAGES)), choice[0].is_dir()

    depth = max(map(len, parts), default=1)
    return files(*max(((f, dropped) for dropped in range(depth) for f in folders), key=merit))
