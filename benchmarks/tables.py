"""Writes the recorded figures into the docs, between `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import coverage_tables
import platform_tables
import post_training_table
import speed_tables
import study_tables
from records import MISSING, markdown, read_record

DOCS = Path(__file__).parents[1] / "docs"


def plain_table(benchmark: str, first: str, columns: dict[str, Callable[[Any], object]]) -> str:
    rows = read_record(benchmark).items()
    return markdown([first, *columns], ([k, *(f(x) for f in columns.values())] for k, x in rows))


def by_cpu(benchmark: str, first: str, show: Callable[[Any], str]) -> str:
    record = read_record(benchmark)
    rows, cpus = (dict.fromkeys(key.split("/")[side] for key in record) for side in (0, 1))
    cells = {key: show(figures) for key, figures in record.items()}
    return markdown(
        [first, *cpus],
        ([row, *(cells.get(f"{row}/{cpu}", MISSING) for cpu in cpus)] for row in rows),
    )


TABLES: dict[str, Callable[[], str]] = {
    **study_tables.TABLES,
    **speed_tables.TABLES,
    "sweep": coverage_tables.sweep,
    "onnx-models": coverage_tables.onnx_models,
    "microcontrollers": platform_tables.microcontrollers,
    "web": platform_tables.web,
    "post-training": post_training_table.table,
    "kernels": partial(
        by_cpu,
        "kernels",
        "Height x width x channels: GMAC/s (of peak)",
        lambda x: f"{x['gmacs']} ({x['gmacs'] / x['peak']:.0%})",
    ),
    "interactions": partial(
        by_cpu, "interactions", "Bi-Real-18, least ms on one thread", lambda x: f"{x['min_ms']:.2f}"
    ),
    "scaling": partial(plain_table, "scaling", "", {"measured": lambda x: x["value"]}),
}


def with_tables(text: str) -> str:
    pattern = r"(?s)(<!-- table: (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("**/*.md"):
        page.write_text(with_tables(page.read_text()))
    speed_tables.draw(DOCS / "images" / "speed.svg")
