"""Writing files and folders so that a failure leaves the old ones whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path to write in `destination`'s stead, which takes its place if nothing is raised.

    If both are folders, only the entries that were written are replaced.
    """
    destination = destination.resolve()
    neighbour = next(folder for folder in (destination, *destination.parents) if folder.is_dir())
    scratch = Path(tempfile.mkdtemp(prefix=".qcompile-", dir=neighbour))
    try:
        draft = scratch / destination.name
        yield draft
        _move(draft, destination)
    finally:
        shutil.rmtree(scratch)


def _move(source: Path, destination: Path) -> None:
    if source.is_dir() and destination.is_dir():
        for entry in list(source.iterdir()):
            _move(entry, destination / entry.name)
        return
    if source.is_file():
        with source.open("rb") as file:
            os.fsync(file.fileno())
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)
