"""Writes a build's files."""

import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from os import sched_getaffinity
from pathlib import Path

from qcompile import ir
from qcompile.codegen.emit.driver import CONSTANTS_FILE, Driver, kernel_symbol
from qcompile.codegen.emit.linker import RUNTIME, RUNTIME_SYMBOLS, Toolchain
from qcompile.codegen.emit.llvm import compile_functions
from qcompile.codegen.emit.manifest import describe
from qcompile.codegen.program import Program
from qcompile.runtime.loader import LIBRARY, MANIFEST, digest, manifest_checksum

KERNELS_PER_OBJECT = 4

_CMAKE_PACKAGE = """\
# find_package(NAME CONFIG REQUIRED PATHS <this folder>), then link qcompile::NAME.
if(NOT TARGET qcompile::NAME)
  include(CMakeFindDependencyMacro)
  find_dependency(Threads)
  add_library(qcompile::NAME STATIC IMPORTED)
  set_target_properties(qcompile::NAME PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libNAME.a"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
    INTERFACE_LINK_LIBRARIES Threads::Threads)
endif()
"""


def emit(program: Program, folder: Path, name: str, static: bool = False) -> None:
    """Fill `folder`, which must not exist yet."""
    folder.mkdir()
    driver, archive = Driver(program, name), f"lib{name}.a"
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        (scratch / CONSTANTS_FILE).write_bytes(driver.constants)
        (scratch / "driver.c").write_text(driver.source)
        kernels = _write_objects(program, name, scratch)
        toolchain = Toolchain(program.target, scratch, name)
        objects = [*toolchain.objects("driver.c"), *kernels]
        toolchain.shared_library(objects, LIBRARY, [*RUNTIME_SYMBOLS, f"qc_get_{name}"])
        toolchain.static_library(objects, archive)
        if static:
            toolchain = replace(toolchain, static=True)
        toolchain.runner([*toolchain.objects("driver.c"), *kernels] if static else [LIBRARY], "run")
        for product in (LIBRARY, archive, "run"):
            shutil.move(scratch / product, folder / product)

    for header in {"model.h", f"{name}.h"}:
        (folder / header).write_text(_header(program.graph, name))
    (folder / f"{name}Config.cmake").write_text(_CMAKE_PACKAGE.replace("NAME", name))
    shutil.copyfile(RUNTIME / "loader.py", folder / "model.py")
    ir.save(program.graph, folder)
    manifest = describe(program, driver, name)
    manifest["flash_bytes"] = (folder / LIBRARY).stat().st_size
    manifest["files"] = {file.name: digest(file.read_bytes()) for file in sorted(folder.iterdir())}
    manifest["checksum"] = manifest_checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def _write_objects(program: Program, name: str, scratch: Path) -> list[str]:
    def write(first: int) -> str:
        functions = program.functions[first : first + KERNELS_PER_OBJECT]
        symbols = [kernel_symbol(name, first + index) for index in range(len(functions))]
        file = f"{symbols[0]}.o"
        compile_functions(functions, symbols, program.target).write_to_file(str(scratch / file))
        return file

    with ThreadPoolExecutor(len(sched_getaffinity(0))) as threads:
        return list(threads.map(write, range(0, len(program.functions), KERNELS_PER_OBJECT)))


def _header(graph: ir.Graph, name: str) -> str:
    sides = (("input", graph.input_shapes), ("output", graph.output_shapes))
    tensors = "".join(
        f"\n   {side} {index}: {' x '.join(['N', *map(str, shape)])}"
        for side, shapes in sides
        for index, shape in enumerate(shapes)
    )
    return (
        (RUNTIME / "include" / "qcompile.h").read_text()
        + f"\n/* This build's model, for qc_create.{tensors} */\n"
        + '#ifdef __cplusplus\nextern "C"\n#endif\n'
        + f"QC_API const qc_model *qc_get_{name}(void);\n"
    )
