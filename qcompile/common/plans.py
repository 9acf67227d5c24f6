"""Plans, which give each layer its widths, and the file that stores one."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qcompile.errors import QCompileError, check_format, describe

REAL = 32
"""The width of a side that stays in float."""


class Widths(NamedTuple):
    """Bits for a layer's weights, and for the activations that it reads."""

    weights: int
    activations: int

    @classmethod
    def parse(cls, text: str) -> "Widths":
        if found := re.fullmatch(rf"\s*([2-8])\s*/\s*([2-8]|{REAL})\s*", str(text)):
            return cls(int(found[1]), int(found[2]))
        raise QCompileError(
            f"bits must be WEIGHTS/ACTIVATIONS, such as 4/8, not {text!r}; "
            f"each is 2 to 8, and activations may be {REAL} to stay in float"
        )

    def __str__(self) -> str:
        return f"{self.weights}/{self.activations}"


BYTES = Widths(8, 8)
FLOAT = Widths(REAL, REAL)

Plan = Mapping[str, Widths]
"""By layer name. Calls of one shared layer have the same name, and so the same widths."""

PLAN_FILE, FORMAT_VERSION = "plan.json", 1


def write_plan(plan: Plan, folder: Path) -> None:
    layers = {name: str(widths) for name, widths in plan.items()}
    document = {"version": FORMAT_VERSION, "layers": layers}
    (folder / PLAN_FILE).write_text(json.dumps(document, indent=2) + "\n")


def read_plan(path: Path) -> Plan:
    """From a plan file, or the run that holds one."""
    path = path / PLAN_FILE if path.is_dir() else path
    try:
        document = json.loads(path.read_bytes())
        check_format(path, document.get("version"), FORMAT_VERSION)
        layers = document["layers"].items()
        return {name: FLOAT if text == str(FLOAT) else Widths.parse(text) for name, text in layers}
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise QCompileError(f"cannot read the plan {path}: {describe(error)}") from error
