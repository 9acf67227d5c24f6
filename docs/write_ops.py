"""Writes docs/ops.md from the two front ends' converters: python docs/write_ops.py"""

import sys
from collections import defaultdict
from pathlib import Path

from qcompile.frontend.onnx import call
from qcompile.frontend.torch import composites, converters, rearranging, value

PAGE = Path(__file__).with_name("ops.md")
OPERATORS = {"and", "or", "xor", "invert", "floordiv", "truediv", "getitem", "setitem"}
OPERATORS |= {"rdiv", "rpow", "rsub", "rtruediv"}

TEXT = """\
# Supported ops

`python docs/write_ops.py` writes this page from the converters.

## PyTorch

Each op works as a function, as a tensor's method or operator, in place or not, and through the
modules that call it. [Models](models.md#what-compiles) has the limits.

{pytorch}

## ONNX

[ONNX](onnx.md) has the limits.

{onnx}
"""


def page():
    return TEXT.format(pytorch=_table(_pytorch_ops()), onnx=_table(_onnx_ops()))


def _pytorch_ops():
    kinds = {_title(group.__name__): set() for group in converters.GROUPS}
    for name, converter in value.CONVERTERS.items():
        kinds[_title(converter.__module__)].add(name)
    kinds[_title(converters.products.__name__)] |= {f.__name__ for f in composites.COMPOSITES}
    kinds["Reshaping and picking"] = rearranging.REARRANGEMENTS
    return {kind: names - OPERATORS for kind, names in kinds.items()}


def _onnx_ops():
    kinds = defaultdict(set)
    for (domain, name), converter in call.CONVERTERS.items():
        is_standard = ("", name) in call.CONVERTERS
        if domain == "com.microsoft" and not is_standard:
            name = f"{domain}.{name}"
        kinds[_title(converter.__module__)].add(name)
    return kinds


def _title(module):
    """The first words of a module's docstring."""
    first_line = sys.modules[module].__doc__.splitlines()[0]
    return first_line.partition(":")[0].partition(". ")[0].removesuffix(".")


def _table(kinds):
    rows = (f"| {kind} | `{'`, `'.join(sorted(names))}` |" for kind, names in kinds.items())
    return "\n".join(["| Kind | Ops |", "| --- | --- |", *rows])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
