"""Compiles and links with Zig's C compiler, which pip installs and which cross-compiles."""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from qcompile.codegen.targets import Target
from qcompile.errors import QCompileError

RUNTIME = Path(str(files("qcompile.runtime"))).resolve()
RUNTIME_SYMBOLS = sorted(
    symbol
    for header in RUNTIME.glob("*/*.h")
    for symbol in re.findall(r"^QC_API .*?(qc_\w+)\(", header.read_text(), re.MULTILINE)
)


@dataclass(frozen=True)
class Toolchain:
    """Works in `scratch`. The C is built for the baseline CPU, so that it can refuse an old one."""

    target: Target
    scratch: Path
    name: str
    static: bool = False

    def objects(self, driver: str) -> list[str]:
        """The driver's and the runtime's."""
        sources = [
            *sorted((RUNTIME / "src").glob("*.c")),
            RUNTIME / "ports" / self.target.platform.port,
        ]
        return [self._compile(Path(driver)), *(self._compile(s, cache=True) for s in sources)]

    def shared_library(self, objects: Sequence[str], out: str, symbols: Iterable[str]) -> None:
        exports = f"{{ global: {'; '.join(symbols)}; local: *; }};\n"
        (self.scratch / "exports.map").write_text(exports)
        flags = ["-shared", f"-Wl,-soname,{out}", "-Wl,--version-script=exports.map", "-Wl,-z,defs"]
        self._cc(*flags, *objects, "-o", out)

    def static_library(self, objects: Sequence[str], out: str) -> None:
        self._zig("ar", "rcsD", out, *objects)

    def runner(self, inputs: Sequence[str], out: str) -> None:
        program = self._compile(
            RUNTIME / "tools" / "run.c", f"-DQC_MODEL=qc_get_{self.name}", cache=True
        )
        self._cc(program, *inputs, "-static" if self.static else "-Wl,-rpath,$ORIGIN", "-o", out)

    def _compile(self, source: Path, *flags: str, cache: bool = False) -> str:
        out = f"{source.stem}{'-musl' * self.static}.o"
        self._cc(*flags, "-c", str(source), "-o", out, cache=cache)
        return out

    def _cc(self, *arguments: str, cache: bool = False) -> None:
        architecture = self.target.isa.architecture
        triple = self.target.platform.zig_triple(architecture, self.static)
        flags = ["-target", triple, *architecture.baseline_flags, "-O2", "-fPIC", "-s"]
        includes = [f"-I{RUNTIME / 'include'}", f"-I{RUNTIME / 'src'}"]
        self._zig(
            "cc", *flags, "-fvisibility=hidden", "-std=gnu11", *includes, *arguments, cache=cache
        )

    def _zig(self, *arguments: str, cache: bool = False) -> None:
        # Zig keeps whatever it compiles, which suits the runtime but not every model's weights.
        private = {} if cache else {"ZIG_LOCAL_CACHE_DIR": str(self.scratch / "cache")}
        result = subprocess.run(
            [str(files("ziglang") / "zig"), *arguments],
            cwd=self.scratch,
            env=os.environ | private,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise QCompileError(f"linking for {self.target.name} failed:\n{result.stderr.strip()}")
