"""A folder of IDX files, as MNIST and its relatives come."""

import gzip
import zlib
from math import prod
from pathlib import Path

import numpy as np

from qcompile.data.base import ArraySplit, Data, numbered_classes
from qcompile.errors import QCompileError
from qcompile.ir import Array

_UNSIGNED_BYTES = b"\0\0\x08"
_GZIP = b"\x1f\x8b"


def recognises(path: Path) -> bool:
    return any(path.glob("*-ubyte*"))


def load(folder: Path) -> Data:
    train, test = (
        ArraySplit(_read(folder, names, "images", 3)[:, None], _read(folder, names, "labels", 1))
        for names in (("train",), ("t10k", "test"))
    )
    return Data(train, test, numbered_classes(train.labels, test.labels))


def _read(folder: Path, splits: tuple[str, ...], content: str, rank: int) -> Array:
    patterns = [f"*{split}-{content}?idx{rank}-ubyte*" for split in splits]
    found = sorted(p for pattern in patterns for p in folder.glob(pattern) if p.is_file())
    found = [path for path in found if path.name.endswith(("ubyte", ".gz")) and path.name[0] != "."]
    if not found:
        raise QCompileError(f"{folder} has no {splits[0]}-{content}-idx{rank}-ubyte or its .gz")
    if len({path.name.removesuffix(".gz").replace(".", "-") for path in found}) > 1:
        raise QCompileError(f"{folder} holds several data sets: {', '.join(p.name for p in found)}")
    path = found[0]
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(_GZIP) else data
    except (OSError, EOFError, zlib.error) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error
    start = 4 + 4 * rank
    if len(data) < start or not data.startswith(_UNSIGNED_BYTES + bytes([rank])):
        raise QCompileError(f"{path} is not an IDX file of {content}")
    shape = np.frombuffer(data, ">u4", rank, offset=4).tolist()
    if len(data) - start != prod(shape):
        raise QCompileError(
            f"{path} holds {len(data) - start} values, not the {prod(shape)} it states"
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
