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
_LIBRARY_SOURCES = ("cpu.c", "instance.c", "pool.c", "unpack.c")
_EXPORTS = "qc_create; qc_destroy; qc_run; qc_observe; qc_last_error; qc_input*; qc_output*"


@dataclass(frozen=True)
class Toolchain:
    """Works in `scratch`. The C is built for the baseline CPU, so that it can refuse an old one."""

    target: Target
    scratch: Path
    name: str

    def shared_library(self, inputs: Sequence[str], out: str) -> None:
        exports = f"{{ global: {_EXPORTS}; qc_get_{self.name}; local: *; }};\n"
        (self.scratch / "exports.map").write_text(exports)
        runtime = [self._runtime_object(source) for source in _LIBRARY_SOURCES]
        flags = ["-shared", f"-Wl,-soname,{out}", "-Wl,--version-script=exports.map", "-Wl,-z,defs"]
        self._cc(*flags, *inputs, *runtime, "-o", out)

    def runner(self, library: str, out: str) -> None:
        program = self._runtime_object("run.c", f"-DQC_MODEL=qc_get_{self.name}")
        self._cc(program, library, "-Wl,-rpath,$ORIGIN", "-o", out)

    def _runtime_object(self, source: str, *flags: str) -> str:
        out = Path(source).with_suffix(".o").name
        self._cc(*flags, "-c", str(RUNTIME / "src" / source), "-o", out, cache=True)
        return out

    def _cc(self, *arguments: str, cache: bool = False) -> None:
        triple = f"{self.target.architecture}-linux-gnu{self.target.abi}.{OLDEST_GLIBC}"
        flags = ["-target", triple, "-O2", "-fPIC", "-fvisibility=hidden", "-std=gnu11", "-s"]
        includes = [f"-I{RUNTIME / 'include'}", f"-I{RUNTIME / 'src'}"]
        # Zig keeps whatever it compiles, which suits the runtime but not every model's weights.
        private = {} if cache else {"ZIG_LOCAL_CACHE_DIR": str(self.scratch / "cache")}
        result = subprocess.run(
            [str(files("ziglang") / "zig"), "cc", *flags, *includes, *arguments],
            cwd=self.scratch,
            env=os.environ | private,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise QCompileError(f"linking for {self.target.name} failed:\n{result.stderr.strip()}")
