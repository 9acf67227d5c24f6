"""Writes a build's files."""

import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from os import sched_getaffinity
from pathlib import Path

from qcompile import ir
from qcompile.codegen.driver import CONSTANTS_FILE, Driver, kernel_symbol
from qcompile.codegen.linker import RUNTIME, Toolchain
from qcompile.codegen.manifest import describe
from qcompile.codegen.program import Program, compile_functions
from qcompile.runtime.loader import LIBRARY, MANIFEST

KERNELS_PER_OBJECT = 4


def emit(program: Program, folder: Path, name: str) -> None:
    """Fill `folder`, which must not exist yet."""
    folder.mkdir()
    driver = Driver(program, name)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        (scratch / CONSTANTS_FILE).write_bytes(driver.constants)
        (scratch / "driver.c").write_text(driver.source)
        inputs = ["driver.c", *_write_objects(program, name, scratch)]
        toolchain = Toolchain(program.target, scratch, name)
        toolchain.shared_library(inputs, LIBRARY)
        toolchain.runner(LIBRARY, "run")
        for product in (LIBRARY, "run"):
            shutil.move(scratch / product, folder / product)
    (folder / "model.h").write_text(_header(program.graph, name))
    shutil.copyfile(RUNTIME / "loader.py", folder / "model.py")
    manifest = describe(program, name, len(driver.constants))
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    ir.save(program.graph, folder)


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
