"""Options and output that several commands share."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qcompile.common.files import read_lines
from qcompile.errors import QCompileError
from qcompile.runtime.loader import MANIFEST


def _import_plugins(sources: list[str] | None) -> list[str] | None:
    for source in sources or []:
        from qcompile.common.specs import import_source

        import_source(source)
    return sources


Plugins = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="FILE.py",
        help="A file or module that defines ops, kernels or targets; repeatable.",
        callback=_import_plugins,
    ),
]
Build = Annotated[Path, Argument(metavar="BUILD", help="A folder that `qcompile build` wrote.")]
RunOrBuild = Annotated[Path, Argument(metavar="RUN|BUILD")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Passes = Annotated[
    list[str] | None,
    Option("--pass", metavar="SPEC", help="file.py:Name[:key=value,after=PASS]; repeatable."),
]
Mean = Annotated[
    list[float] | None, Option(help="Subtracted from pixels in [0, 1]; one, or one a channel.")
]
Std = Annotated[
    list[float] | None, Option(min=1e-9, help="Then divides them; one, or one a channel.")
]
Classes = Annotated[
    list[str] | None,
    Option(metavar="A,B|FILE", help="The classes' names in order, or a file with one a line."),
]
Threads = Annotated[int, Option(min=1, max=256)]


def is_build(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_classes(given: list[str] | None) -> list[str] | None:
    """The names that `--classes` gave."""
    if not given or len(given) > 1:
        return given or None
    if os.path.isfile(given[0]):  # noqa: PTH113 (Path raises on a long list of names)
        return read_lines(Path(given[0]))
    if given[0].endswith(".txt"):
        raise QCompileError(f"there is no file of class names at {given[0]}")
    return [name.strip() for name in given[0].split(",")]


def print_figures(figures: Mapping[str, Any], as_json: bool) -> None:
    print(json.dumps(figures) if as_json else "  ".join(f"{k} {v:.4f}" for k, v in figures.items()))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > is right-aligned."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        justify: Any = "right" if heading.startswith(">") else "left"
        table.add_column(heading.removeprefix(">"), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
