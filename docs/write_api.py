"""Rewrites docs/api.md from the signatures and docstrings of what each public package exports."""

import ast
import inspect
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
PACKAGES = (
    "qcompile",
    "qcompile.runtime",
    "qcompile.training",
    "qcompile.data",
    "qcompile.methods",
    "qcompile.quantizers",
    "qcompile.passes",
    "qcompile.passes.training",
    "qcompile.ir",
    "qcompile.codegen.kernels",
    "qcompile.codegen.microkernels",
    "qcompile.codegen.schedules",
    "qcompile.codegen.targets",
)
INTRODUCTION = """# API reference

`python docs/write_api.py` writes this page from the code.
The C API is in [deployment](deployment.md).
"""
NO_BODY = ast.Expr(ast.Constant(...))


def reference() -> str:
    packages = [import_module(name) for name in PACKAGES]
    contents = "".join(f"| `{p.__name__}` | {_first_line(p)} |\n" for p in packages)
    parts, described = [INTRODUCTION, f"| Package | Holds |\n| --- | --- |\n{contents}"], set()
    for package in packages:
        parts.append(f"## {package.__name__}\n")
        for name in sorted(package.__all__, key=str.lower):
            exported = getattr(package, name)
            is_definition = inspect.isclass(exported) or inspect.isroutine(exported)
            if is_definition and exported not in described:
                described.add(exported)
                parts += _describe(name, exported)
    return _formatted("\n".join(parts))


def _first_line(package: object) -> str:
    return (inspect.getdoc(package) or "").partition("\n")[0]


def _describe(name: str, exported: type) -> Iterator[str]:
    if not exported.__module__.startswith("qcompile"):  # an alias of another library's type
        return
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(exported))).body
    docstring = ast.get_docstring(definition)
    members = list(_members(definition)) if isinstance(definition, ast.ClassDef) else []
    definition.name, definition.decorator_list = name, []
    definition.body = members or [NO_BODY]
    yield f"### {name}\n\n```python\n{ast.unparse(definition)}\n```\n"
    if docstring:
        yield f"{docstring}\n"


def _members(definition: ast.ClassDef) -> Iterator[ast.stmt]:
    """The public fields and methods, each with its docstring but without its code."""
    follows_public_field = False
    for member in definition.body:
        if isinstance(member, ast.Expr) and follows_public_field:
            yield ast.Expr(ast.Name(f'"""{member.value.value}"""'))  # unparse would escape it
        follows_public_field = isinstance(member, ast.AnnAssign) and _is_public(member.target.id)
        if follows_public_field:
            yield member
        elif isinstance(member, ast.FunctionDef) and _is_public(member.name):
            member.body = member.body[:1] if ast.get_docstring(member) else [NO_BODY]
            yield member


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in ("__init__", "__call__")


def _formatted(page: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", PAGE]
    return subprocess.check_output(command, input=page, encoding="utf-8")


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
