"""Runs builds. It needs NumPy alone."""

from qcompile.runtime.loader import Module, ModuleError, load, read_manifest

__all__ = ["Module", "ModuleError", "load", "read_manifest"]
