"""Packages for the platforms that have an operating system."""

from dataclasses import replace

from qcompile.codegen.emit.linker import IMPORT_LIBRARY, RUNTIME_SYMBOLS
from qcompile.codegen.emit.packages.base import Package, Parts, files_for_c
from qcompile.codegen.targets.linux import musl_flags

_OWN_FOLDER = {"linux": "$ORIGIN", "macos": "@loader_path"}


def for_desktop(parts: Parts) -> Package:
    toolchain, objects = parts.toolchain, parts.objects()
    system = toolchain.target.platform.name
    library = toolchain.shared_library(objects, [*RUNTIME_SYMBOLS, parts.entry])
    others = [toolchain.static_library(objects), parts.copied("loader.py", "model.py")]
    if system == "windows":
        others.append(IMPORT_LIBRARY)
        name, with_library = "run.exe", [IMPORT_LIBRARY]
    else:
        name, with_library = "run", [library, f"-Wl,-rpath,{_OWN_FOLDER[system]}"]
    if parts.static and system == "linux":
        program = _static_program(parts, _with_musl(parts).objects())
    else:
        inputs = objects if parts.static else with_library
        program = toolchain.link(name, toolchain.tool("run.c"), *inputs)
    return Package(library, program, [*others, *files_for_c(parts)], parts.size_of(library))


def for_android(parts: Parts) -> Package:
    """Only the NDK can link against Android's C library, so `run` brings its own."""
    library = parts.toolchain.static_library(parts.objects())
    program = _static_program(parts, [library])
    return Package(library, program, files_for_c(parts), parts.size_of(library))


def _with_musl(parts: Parts) -> Parts:
    flags = musl_flags(parts.program.target.isa)
    return replace(parts, toolchain=replace(parts.toolchain, system_flags=flags))


def _static_program(parts: Parts, inputs: list[str]) -> str:
    toolchain = _with_musl(parts).toolchain
    return toolchain.link("run", toolchain.tool("run.c"), *inputs, "-static")
