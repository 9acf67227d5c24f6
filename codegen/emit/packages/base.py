"""What goes into a package and what comes out, and the files that C programs need of any."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcompile.codegen.emit.driver import Driver
from qcompile.codegen.emit.linker import RUNTIME, Toolchain
from qcompile.codegen.program import Program

DRIVER = "driver.c"

_CMAKE_PACKAGE = """\
# find_package({name} CONFIG REQUIRED PATHS <this folder>), then link qcompile::{name}.
if(NOT TARGET qcompile::{name})
  add_library(qcompile::{name} STATIC IMPORTED)
  set_target_properties(qcompile::{name} PROPERTIES
    IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/lib{name}.a"
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}")
{threads}endif()
"""
_CMAKE_THREADS = """\
  include(CMakeFindDependencyMacro)
  find_dependency(Threads)
  target_link_libraries(qcompile::{name} INTERFACE Threads::Threads)
"""


@dataclass(frozen=True)
class Parts:
    """A compiled model. The driver and the kernels' objects are in the toolchain's folder."""

    program: Program
    driver: Driver
    toolchain: Toolchain
    kernels: Sequence[str]
    modules: Sequence[Any]  # TVM's, from which those objects were written
    static: bool

    @property
    def folder(self) -> Path:
        return self.toolchain.scratch

    @property
    def entry(self) -> str:
        return f"qc_get_{self.toolchain.name}"

    def objects(self) -> list[str]:
        return [*self.toolchain.objects(DRIVER), *self.kernels]

    def size_of(self, file: str) -> int:
        return (self.folder / file).stat().st_size

    def written(self, file: str, text: str) -> str:
        (self.folder / file).write_text(text, "utf-8")
        return file

    def copied(self, source: str, file: str | None = None) -> str:
        """A file of the runtime's."""
        return self.written(file or Path(source).name, (RUNTIME / source).read_text("utf-8"))


@dataclass(frozen=True)
class Package:
    """Each name is that of a file in the toolchain's folder."""

    library: str  # holds the model
    program: str  # runs it on files
    others: Sequence[str]
    flash_bytes: int
    extra_ram_bytes: int = 0  # beside an instance's memory


def files_for_c(parts: Parts) -> list[str]:
    """The headers and the CMake package, which go with a static library."""
    name, header = parts.toolchain.name, _header(parts)
    threads = _CMAKE_THREADS.format(name=name) if parts.program.target.platform.is_hosted else ""
    texts = {"model.h": header, f"{name}.h": header}
    texts[f"{name}Config.cmake"] = _CMAKE_PACKAGE.format(name=name, threads=threads)
    return list(map(parts.written, texts, texts.values()))


def _header(parts: Parts) -> str:
    graph, prefix = parts.program.graph, f"QC_{parts.toolchain.name.upper()}"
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
        + f"QC_API const qc_model *{parts.entry}(void);\n"
        + "\n/* Enough for qc_create_in with one thread. */\n"
        + f"#define {prefix}_MEMORY_BYTES {parts.driver.ram_bytes}\n"
    )
