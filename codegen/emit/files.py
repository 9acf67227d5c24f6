"""Writes a build's files."""

import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from qcompile import ir
from qcompile.codegen.emit.driver import CONSTANTS_FILE, LEAD_IN, Driver, kernel_symbol
from qcompile.codegen.emit.linker import Toolchain
from qcompile.codegen.emit.llvm import compile_functions
from qcompile.codegen.emit.manifest import describe
from qcompile.codegen.emit.packages import PACKAGERS, Parts
from qcompile.codegen.emit.packages.base import DRIVER
from qcompile.codegen.program import Program
from qcompile.runtime.loader import MANIFEST, digest, manifest_checksum

KERNELS_PER_OBJECT = 4


def emit(program: Program, folder: Path, name: str, static: bool = False) -> None:
    """Fill `folder`, which must not exist yet."""
    folder.mkdir()
    driver = Driver(program, name)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        (scratch / CONSTANTS_FILE).write_bytes(LEAD_IN + driver.constants)
        (scratch / DRIVER).write_text(driver.source)
        objects, modules = zip(*_write_objects(program, name, scratch), strict=True)
        toolchain = Toolchain(program.target, scratch, name)
        parts = Parts(program, driver, toolchain, objects, modules, static)
        package = PACKAGERS[program.target.platform.name](parts)
        for file in (package.library, package.program, *package.others):
            shutil.move(scratch / file, folder / file)

    ir.save(program.graph, folder)
    manifest = describe(program, driver, package, name)
    manifest["files"] = {file.name: digest(file.read_bytes()) for file in sorted(folder.iterdir())}
    manifest["checksum"] = manifest_checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def _write_objects(program: Program, name: str, scratch: Path) -> list[tuple[str, Any]]:
    """Each object file's name, and the module that it was written from."""

    def write(first: int) -> tuple[str, Any]:
        functions = program.functions[first : first + KERNELS_PER_OBJECT]
        symbols = [kernel_symbol(name, first + index) for index in range(len(functions))]
        module, file = compile_functions(functions, symbols, program.target), f"{symbols[0]}.o"
        module.write_to_file(str(scratch / file))
        return file, module

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(write, range(0, len(program.functions), KERNELS_PER_OBJECT)))
