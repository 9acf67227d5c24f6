"""Lets a package grow by one file at a time."""

import pkgutil
from importlib import import_module


def import_modules_of(package: str) -> None:
    """Import every module of a package, so that whatever they define can register itself."""
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")
