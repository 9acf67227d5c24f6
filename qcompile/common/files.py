"""Reads lists from text files, and writes files so that a failure leaves the old ones whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qcompile.common.locks import locked
from qcompile.errors import QCompileError

SCRATCH_PREFIX = ".qcompile-draft-"


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 file that are not blank, without their surrounding spaces."""
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise QCompileError(f"cannot read {path}: save it as UTF-8") from None


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and move it to `destination` if nothing is raised.

    If both are folders, only the entries that were written are replaced.
    """
    with draft_of(destination) as draft:
        yield draft
        move(draft, destination.resolve())


@contextmanager
def draft_of(destination: Path) -> Iterator[Path]:
    """Yield an unused path on `destination`'s file system. What is left there is then deleted."""
    destination = destination.resolve()
    nearest = next(folder for folder in (destination, *destination.parents) if folder.is_dir())
    remove_abandoned_drafts(nearest)
    with ExitStack() as stack:
        scratch = None
        while scratch is None or not scratch.is_dir():
            scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=nearest))
            # Until it is locked, another process may take it for abandoned and remove it.
            with suppress(FileNotFoundError):
                stack.enter_context(locked(scratch))
        stack.callback(shutil.rmtree, scratch)
        yield scratch / destination.name


def remove_abandoned_drafts(folder: Path) -> None:
    """Delete the drafts that killed processes left in `folder`. A live one's draft is locked."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError), locked(scratch, wait=False):
            shutil.rmtree(scratch)


def move(source: Path, destination: Path) -> None:
    """Replace a file in one step, or merge a folder into another file by file."""
    if source.is_dir() and destination.is_dir():
        for entry in list(source.iterdir()):
            move(entry, destination / entry.name)
        return
    if source.is_file():
        with source.open("rb") as file:
            os.fsync(file.fileno())
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)
