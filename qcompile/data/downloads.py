"""Named data sets, fetched once into a cache."""

import hashlib
import logging
import os
import shutil
import tarfile
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from qcompile.common.files import staged
from qcompile.errors import QCompileError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    url: str
    md5: dict[str, str]  # by file name
    system_copy: str | None = None  # where a distribution's package puts it
    classes: tuple[str, ...] = ()


def _idx_files(*checksums: str) -> dict[str, str]:
    kinds = ("images-idx3", "labels-idx1")
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in kinds]
    return dict(zip(names, checksums, strict=True))


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        "/usr/share/datasets/fashion-mnist",
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
    "cifar100": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
}


def fetch(name: str, source: Source) -> Path:
    """The data set's folder, which appears only once every file has passed its checksum."""
    if source.system_copy and Path(source.system_copy).is_dir():
        return Path(source.system_copy)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "qcompile" / "data" / name
    if not folder.is_dir():
        with staged(folder) as draft:
            draft.mkdir()
            for file, checksum in source.md5.items():
                _download(source.url + file, draft / file, checksum)
    return folder


def _download(url: str, path: Path, checksum: str) -> None:
    log.info("downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, HTTPException) as error:
        raise QCompileError(f"cannot download {url}: {error}; give --data a local copy") from error
    if hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() != checksum:
        raise QCompileError(f"{url} does not match its checksum")
    if path.name.endswith(".tar.gz"):
        unpack(path, path.parent)
        path.unlink()


def unpack(path: Path, folder: Path) -> None:
    """For an archive that has matched its checksum."""
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
        archive.extractall(folder)
