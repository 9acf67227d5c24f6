"""Compiles and links with Zig's C compiler, which pip installs and which cross-compiles."""

import os
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from qcompile.codegen.targets import OLDEST_GLIBC, Target
from qcompile.errors import QCompileError

RUNTIME = Path(str(files("qcompile.runtime"))).resolve()
_LIBRARY_SOURCES = ("boxes.c", "cpu.c", "error.c", "instance.c", "model.c", "pool.c", "unpack.c")
RUNTIME_SYMBOLS = (
    *(
        "qc_create",
        "qc_destroy",
        "qc_run*",
        "qc_observe",
        "qc_last_error",
        "qc_input*",
        "qc_output*",
    ),
    *("qc_class_name", "qc_find_boxes"),
)


@dataclass(frozen=True)
class Toolchain:
    """Works in `scratch`. The C is built for the baseline CPU, so that it can refuse an old one."""

    target: Target
    scratch: Path
    name: str
    static: bool = False  # against musl, since glibc cannot be linked so

    def objects(self, driver: str) -> list[str]:
        """The driver's and the runtime's."""
        return [
            self._compile(Path(driver)),
            *(self._compile(RUNTIME / "src" / s, cache=True) for s in _LIBRARY_SOURCES),
        ]

    def shared_library(self, objects: Sequence[str], out: str, symbols: Iterable[str]) -> None:
        exports = f"{{ global: {'; '.join(symbols)}; local: *; }};\n"
        (self.scratch / "exports.map").write_text(exports)
        flags = ["-shared", f"-Wl,-soname,{out}", "-Wl,--version-script=exports.map", "-Wl,-z,defs"]
        self._cc(*flags, *objects, "-o", out)

    def static_library(self, objects: Sequence[str], out: str) -> None:
        self._zig("ar", "rcsD", out, *objects)

    def runner(self, inputs: Sequence[str], out: str) -> None:
        program = self._compile(
            RUNTIME / "src" / "run.c", f"-DQC_MODEL=qc_get_{self.name}", cache=True
        )
        self._cc(program, *inputs, "-static" if self.static else "-Wl,-rpath,$ORIGIN", "-o", out)

    def _compile(self, source: Path, *flags: str, cache: bool = False) -> str:
        out = f"{source.stem}{'-musl' * self.static}.o"
        self._cc(*flags, "-c", str(source), "-o", out, cache=cache)
        return out

    def _cc(self, *arguments: str, cache: bool = False) -> None:
        libc = f"musl{self.target.abi}" if self.static else f"gnu{self.target.abi}.{OLDEST_GLIBC}"
        flags = ["-target", f"{self.target.architecture}-linux-{libc}", "-O2", "-fPIC", "-s"]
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
