"""The package for a microcontroller: a static library, and a program for the emulator."""

import re

from qcompile.codegen.emit.linker import RUNTIME
from qcompile.codegen.emit.packages.base import Package, Parts, files_for_c
from qcompile.codegen.targets.cortex_m import PROCESSORS

RUNTIME_STACK_BYTES = 448
"""At most, for the runtime's calls down to a kernel, and for the arithmetic routines below it."""
ERROR_BYTES = 128  # the runtime's only variable


def for_microcontroller(parts: Parts) -> Package:
    toolchain, board = parts.toolchain, PROCESSORS[parts.program.target.isa.llvm_cpu].board
    library = toolchain.static_library(parts.objects())

    def linked(script: str, prologue: str, *inputs: str) -> str:
        text = prologue + (RUNTIME / "tools" / f"{script}.ld").read_text()
        flags = [f"-Wl,-T,{parts.written(f'{script}.ld', text)}", "-Wl,--gc-sections"]
        return toolchain.link(f"{script}.elf", *flags, *inputs, library)

    addresses = (
        f"VECTORS = {board.vectors}; RAM = {board.memory}; RAM_BYTES = {board.memory_bytes};"
    )
    program = linked("firmware", addresses, toolchain.tool("firmware.c"), "-Wl,-e,reset")
    least = linked("footprint", "", f"-Wl,-e,{parts.entry}")
    toolchain.zig("objcopy", "-O", "binary", least, "footprint.bin")
    stack = max(map(_largest_frame, (module.inspect_source("asm") for module in parts.modules)))
    ram = stack + RUNTIME_STACK_BYTES + ERROR_BYTES
    return Package(library, program, files_for_c(parts), parts.size_of("footprint.bin"), ram)


def _largest_frame(assembly: str) -> int:
    """Each function's unwinding directives say what it puts on the stack."""

    def frame(function: str) -> int:
        saved = re.findall(r"\.(v?)save\s+\{(.*)\}", function)
        registers = sum((8 if double else 4) * len(names.split(",")) for double, names in saved)
        return registers + sum(map(int, re.findall(r"\.pad\s+#(\d+)", function)))

    return max(map(frame, assembly.split(".fnstart")))
