"""The `methods` and `passes` commands."""

import inspect
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from qcompile.cli.common import print_table

_NOT_OPTIONS = {"before", "after", "estimate"}


def methods() -> None:
    """List the training methods, with their options."""
    from qcompile.methods import METHODS

    rows = ([name, *_describe(method)] for name, method in _installed("method", METHODS).items())
    print_table(["method", "options", "what it does"], rows)


def passes() -> None:
    """List the passes in the order in which they run, and then those of installed packages."""
    from qcompile.api.preparation import STANDARD_PASSES
    from qcompile.passes.lowering import pipeline

    steps: list[Any] = [*STANDARD_PASSES, *pipeline(lambda node: 0)]
    standard = {step.name: type(step) for step in steps}
    rows = (
        [name, step.stage, *_describe(step)] for name, step in _installed("pass", standard).items()
    )
    print_table(["pass", "stage", "options", "what it does"], rows)


def _installed(kind: str, built_in: Mapping[str, Any]) -> dict[str, Any]:
    from qcompile.common import specs

    return {name: specs.load(entry) for name, entry in specs.available(kind, built_in).items()}


def _describe(kind: Any) -> tuple[str, str]:
    """A dataclass's options with their defaults, and the first line of its docstring."""

    def text(value: object) -> str:
        if isinstance(value, tuple):
            return "/".join(map(str, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    options = (
        option.name
        if option.default in (MISSING, None, ())
        else f"{option.name}={text(option.default)}"
        for option in fields(kind)
        if option.name not in _NOT_OPTIONS
    )
    return " ".join(options), (inspect.getdoc(kind) or "").partition("\n")[0]
