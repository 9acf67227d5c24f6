"""Turns text such as `dorefa:w=2,a=2` or `file.py:Name` into objects."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from qcompile.errors import QCompileError, describe, look_up, unknown_name

LIST_SEPARATOR = "/"
ENTRY_POINTS = {"pass": "qcompile.passes", "method": "qcompile.methods", "model": "qcompile.models"}


def resolve(kind: str, spec: str, built_in: Mapping[str, Any]) -> tuple[Any, dict[str, str]]:
    """What `NAME`, `package.module:NAME` or `file.py:NAME` means, and any `:key=value,...`."""
    head, _, rest = spec.strip().partition(":")
    attribute, _, options = rest.partition(":")
    built_in = available(kind, built_in) if head not in built_in else built_in
    if head not in built_in and attribute.isidentifier():
        return load_attribute(head, attribute), _parse_options(spec, options)
    return load(look_up(kind, head, built_in)), _parse_options(spec, rest)


def available(kind: str, built_in: Mapping[str, Any]) -> dict[str, Any]:
    """What is built in, and the entry points of installed packages."""
    installed = entry_points(group=ENTRY_POINTS[kind]) if kind in ENTRY_POINTS else ()
    return {**built_in, **{point.name: point for point in installed if point.name not in built_in}}


def load(entry: Any) -> Any:
    return load_attribute(entry.module, entry.attr) if isinstance(entry, EntryPoint) else entry


def create(kind: str, spec: str, built_in: Mapping[str, Any], **offered: Any) -> Any:
    """Call what `spec` names with its options, and with those of `offered` that it asks for."""
    factory, options = resolve(kind, spec, built_in)
    if not callable(factory):
        raise QCompileError(f"{kind} {spec!r} is not a class or function")
    parameters = inspect.signature(factory).parameters
    arguments = {key: value for key, value in offered.items() if key in parameters}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for key, text in options.items():
        if key not in parameters and not takes_any:
            raise unknown_name(f"{spec.partition(':')[0]} option", key, parameters)
        arguments[key] = _convert(f"{kind} {spec!r}", key, text, _annotation(factory, key))
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise QCompileError(f"{kind} {spec!r}: {error}") from None
    return factory(**arguments)


def import_source(source: str) -> Any:
    """A module or a `.py` file, found as `python` would find it from here."""
    try:
        return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except Exception as error:
        raise QCompileError(f"cannot import {source}: {describe(error)}") from error


def load_attribute(source: str, name: str) -> Any:
    """`name` from a module or a `.py` file."""
    module = import_source(source)
    public = {key: value for key, value in vars(module).items() if not key.startswith("__")}
    return look_up(f"name in {source}", name, public)


def _import_module(name: str) -> Any:
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    path = path.resolve()
    spec = importlib.util.spec_from_file_location(f"_qcompile_user_{path.stem}", path)
    assert spec and spec.loader
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _parse_options(spec: str, text: str) -> dict[str, str]:
    options = {}
    for item in filter(None, text.split(",")):
        key, equals, value = item.partition("=")
        if not equals:
            raise QCompileError(
                f"{spec!r}: expected key=value, got {item!r}; write a list as a{LIST_SEPARATOR}b"
            )
        options[key.strip()] = value.strip()
    return options


def _annotation(factory: Callable[..., Any], key: str) -> Any:
    owner = getattr(factory, "func", factory)
    hints = get_type_hints(owner)
    if inspect.isclass(owner):
        hints = get_type_hints(owner.__init__) | hints
    return hints.get(key)


def _convert(context: str, key: str, text: str, annotation: Any) -> Any:
    value = text.split(LIST_SEPARATOR) if get_origin(annotation) is tuple else text
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    for candidate in [annotation] if annotation else [int, float, bool, str]:
        try:
            return TypeAdapter(candidate, config=config).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].lower()
    raise QCompileError(f"{context}: {key}={text}: {problem}")
