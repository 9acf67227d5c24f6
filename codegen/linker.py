"""Compiles and links with Zig's C compiler, which pip installs and which cross-compiles."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from qcompile.codegen.targets import OLDEST_GLIBC, Target
from qcompile.errors import QCompileError

RUNTIME = Path(str(files("qcompile.runtime"))).resolve()
RUNTIME_SOURCES = [RUNTIME / "src" / f"{name}.c" for name in ("cpu", "instance", "pool", "unpack")]
_EXPORTS = ("qc_create", "qc_destroy", "qc_run", "qc_observe", "qc_last_error")
_EXPORT_PATTERNS = ("qc_input*", "qc_output*")


@dataclass(frozen=True)
class Toolchain:
    """Works in `scratch`. The C is built for the baseline CPU, so that it can refuse an old one."""

    target: Target
    scratch: Path
    name: str

    def shared_library(self, inputs: Sequence[str | Path], out: Path) -> None:
        symbols = "; ".join([*_EXPORTS, *_EXPORT_PATTERNS, f"qc_get_{self.name}"])
        (self.scratch / "exports.map").write_text(f"{{ global: {symbols}; local: *; }};\n")
        flags = ["-shared", f"-Wl,-soname,{out.name}", "-Wl,--version-script=exports.map"]
        self._cc(*flags, "-Wl,-z,defs", *inputs, *RUNTIME_SOURCES, "-o", out)

    def runner(self, library: Path, out: Path) -> None:
        self._cc(*self._runner_source(), library, "-Wl,-rpath,$ORIGIN", "-o", out)

    def _runner_source(self) -> list[str | Path]:
        return [f"-DQC_MODEL=qc_get_{self.name}", RUNTIME / "src" / "run.c"]

    def _cc(self, *arguments: str | Path, libc: str = "gnu") -> None:
        version = f".{OLDEST_GLIBC}" if libc == "gnu" else ""
        triple = f"{self.target.architecture}-linux-{libc}{self.target.abi}{version}"
        flags = ["-target", triple, "-O2", "-fPIC", "-fvisibility=hidden", "-std=gnu11", "-s"]
        includes = [f"-I{RUNTIME / 'include'}", f"-I{RUNTIME / 'src'}"]
        self._zig("cc", *flags, *includes, *arguments)

    def _zig(self, *arguments: str | Path) -> None:
        zig = Path(str(files("ziglang"))) / "zig"
        # A local cache of our own, or Zig would keep a copy of every model's weights.
        environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": str(self.scratch / "cache")}
        result = subprocess.run(
            [zig, *arguments], cwd=self.scratch, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            raise QCompileError(f"linking for {self.target.name} failed:\n{result.stderr.strip()}")
