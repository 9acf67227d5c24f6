"""The error that users are meant to read."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")


class QCompileError(Exception):
    """A problem with the user's model, data or options; the command line prints it bare."""


def describe(error: Exception) -> str:
    """An error that came out of a user's code needs its kind to make sense."""
    return str(error) if isinstance(error, QCompileError) else f"{type(error).__name__}: {error}"


def unknown_name(kind: str, name: str, choices: Iterable[str]) -> QCompileError:
    """An error for a name that does not exist, which suggests the nearest that does."""
    known = sorted(choices)
    if nearest := get_close_matches(name, known, n=1, cutoff=0.5):
        return QCompileError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    listed = ", ".join(known[:30]) + (", ..." if len(known) > 30 else "")
    hint = f"choose from {listed}" if known else "there are none"
    return QCompileError(f"unknown {kind} {name!r}; {hint}")


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    if name not in table:
        raise unknown_name(kind, name, table)
    return table[name]


def check_format(what: object, found: object, supported: int) -> None:
    """Refuse a stored file unless its format version is `supported` or an earlier one."""
    if found is None:
        raise QCompileError(f"{what} was not written by qcompile")
    if found not in range(1, supported + 1):
        raise QCompileError(
            f"{what} has format version {found}, but this qcompile reads up to version "
            f"{supported}; upgrade qcompile"
        )
