"""Moves a finished build into its folder without losing a file of the user's.

Builds into one folder take turns. Before the first file moves, a journal records the checksums of
the old files and the new, so that after a kill the next build still knows which are a build's.
The manifest is removed first and arrives last, so a half-placed folder never passes for a build.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qcompile.common.files import draft_of, move, remove_abandoned_drafts, staged
from qcompile.common.locks import locked
from qcompile.errors import QCompileError
from qcompile.runtime.loader import MANIFEST, digest

JOURNAL = ".qcompile-placing.json"

Checksums = dict[str, list[str]]
"""For each path within the folder, the contents that some build gave it."""


@contextmanager
def placed_build(folder: Path) -> Iterator[Path]:
    """Yield a path at which to write a build, and move that into `folder` if nothing is raised."""
    if folder.exists() and not folder.is_dir():
        raise QCompileError(f"{folder} is a file; choose another --out")
    with draft_of(folder) as draft:
        yield draft
        folder.resolve().mkdir(parents=True, exist_ok=True)
        with locked(folder):
            _place(draft, folder)
    remove_abandoned_drafts(folder.resolve().parent)


def _place(draft: Path, folder: Path) -> None:
    files = sorted(path for path in draft.rglob("*") if path.is_file())
    new = {path.relative_to(draft).as_posix(): digest(path.read_bytes()) for path in files}
    known = _recorded_checksums(folder)
    _check_nothing_is_lost(folder, new, known)
    obsolete = [name for name in known if name not in new and _is_unchanged(folder, name, known)]

    journal = known | {name: [*known.get(name, []), checksum] for name, checksum in new.items()}
    with staged(folder / JOURNAL) as path:
        path.write_text(json.dumps(journal))
    for name in (MANIFEST, *obsolete):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: name == MANIFEST):
        move(draft / name, folder.resolve() / name)
    (folder / JOURNAL).unlink()


def _check_nothing_is_lost(folder: Path, new: dict[str, str], known: Checksums) -> None:
    foreign, edited = [], []
    for name, checksum in new.items():
        path = folder / name
        if not os.path.lexists(path) or _is_unchanged(folder, name, {name: [checksum]}):
            continue
        if name not in known or not path.is_file():
            foreign.append(name)
        elif not _is_unchanged(folder, name, known) and _is_text(path):
            edited.append(name)  # a changed binary is damaged, and building again is the remedy
    for names, reason in ((foreign, "no build wrote"), (edited, "changed since the last build")):
        if names:
            raise QCompileError(
                f"building in {folder} would overwrite {', '.join(names)}, which {reason}; "
                "move that away, or choose another --out"
            )


def _recorded_checksums(folder: Path) -> Checksums:
    """What the folder's manifest lists, and the journal of a build that was killed."""
    journal = folder / JOURNAL
    known: Checksums = json.loads(journal.read_bytes()) if journal.is_file() else {}
    try:
        contents = (folder / MANIFEST).read_bytes()
        manifest = json.loads(contents)
        if "architecture" not in manifest:  # another program's file of the same name
            return known
        listed = {**manifest["files"], MANIFEST: digest(contents)}
    except (OSError, ValueError, LookupError, TypeError):
        return known
    return known | {name: [*known.get(name, []), checksum] for name, checksum in listed.items()}


def _is_unchanged(folder: Path, name: str, known: Checksums) -> bool:
    path = folder / name
    inside = path.parent.resolve().is_relative_to(folder.resolve())
    return inside and path.is_file() and digest(path.read_bytes()) in known[name]


def _is_text(path: Path) -> bool:
    contents = path.read_bytes()
    return bool(contents) and b"\0" not in contents
