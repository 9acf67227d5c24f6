"""The latest figures of each benchmark, from which tables.py writes the docs' tables."""

import fcntl
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
MISSING = "not run"


def cpu_name() -> str:
    """With its family, since a virtual machine gives little more than the brand."""
    pattern = r"(?s)cpu family\s*: (\d+).*?model name\s*: ([^\n]*)"
    described = re.search(pattern, Path("/proc/cpuinfo").read_text())
    return f"{described[2]}, family {described[1]}" if described else "unnamed CPU"


def read_record(benchmark: str) -> dict[str, dict[str, Any]]:
    path = RESULTS / f"{benchmark}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def update_record(benchmark: str, row: str, figures: dict[str, Any]) -> None:
    with (RESULTS / f"{benchmark}.json").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # rows may train side by side
        file.seek(0)
        record = json.loads(file.read() or "{}")
        record[row] = record.get(row, {}) | figures
        lines = (f"{json.dumps(key)}: {json.dumps(record[key])}" for key in record)
        file.truncate(0)
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def markdown(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
