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
SHARED_LIBRARIES = {"linux": "libmodel.so", "macos": "libmodel.dylib", "windows": "model.dll"}
IMPORT_LIBRARY = "model.lib"


@dataclass(frozen=True)
class Toolchain:
    """Works in `scratch`. The C is built for the baseline CPU, so that it can refuse an old one."""

    target: Target
    scratch: Path
    name: str
    system_flags: Sequence[str] = ()  # in place of the platform's own

    def objects(self, driver: str) -> list[str]:
        """The driver's and the runtime's."""
        ports = (RUNTIME / "ports" / port for port in self.target.platform.ports)
        sources = [*sorted((RUNTIME / "src").glob("*.c")), *ports]
        return [self._compile(Path(driver)), *(self._compile(s, cache=True) for s in sources)]

    def tool(self, source: str) -> str:
        """The object of a file in runtime/tools."""
        model = f"-DQC_MODEL=qc_get_{self.name}"
        return self._compile(RUNTIME / "tools" / source, model, cache=True)

    def shared_library(self, objects: Sequence[str], symbols: Iterable[str]) -> str:
        """Its name. It exports `symbols` alone; on macOS, where Zig takes no list, kernels too."""
        system = self.target.platform.name
        out = SHARED_LIBRARIES[system]
        if system == "windows":
            listing = "EXPORTS\n" + "".join(f"{symbol}\n" for symbol in symbols)
            flags = [self._written("exports.def", listing), f"-Wl,--out-implib,{IMPORT_LIBRARY}"]
        elif system == "macos":
            flags = [f"-Wl,-install_name,@rpath/{out}"]
        else:
            script = self._written("exports.map", f"{{ global: {'; '.join(symbols)}; local: *; }};")
            flags = [f"-Wl,-soname,{out}", f"-Wl,--version-script={script}", "-Wl,-z,defs"]
        return self.link(out, "-shared", *flags, *objects)

    def static_library(self, objects: Sequence[str]) -> str:
        out = f"lib{self.name}.a"
        kind = "darwin" if self.target.platform.name == "macos" else "gnu"
        self.zig("ar", f"--format={kind}", "rcsD", out, *objects)
        return out

    def link(self, out: str, *arguments: str) -> str:
        self._cc(*arguments, "-o", out)
        return out

    def zig(self, *arguments: str, cache: bool = False) -> None:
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

    def _written(self, name: str, text: str) -> str:
        (self.scratch / name).write_text(text)
        return name

    def _compile(self, source: Path, *flags: str, cache: bool = False) -> str:
        out = f"{source.stem}{'-other' * bool(self.system_flags)}.o"
        self._cc(*flags, "-c", str(source), "-o", out, cache=cache)
        return out

    def _cc(self, *arguments: str, cache: bool = False) -> None:
        isa, platform = self.target.isa, self.target.platform
        flags = [*(self.system_flags or platform.zig_flags(isa)), "-Os" if isa.for_size else "-O2"]
        flags += ["-fvisibility=hidden", "-std=gnu11"]
        # Symbols take no flash, and a debugger needs them.
        flags += ["-g0" if platform.name == "bare-metal" else "-s"]
        flags += [] if platform.is_hosted else ["-ffreestanding"]
        includes = [f"-I{RUNTIME / 'include'}", f"-I{RUNTIME / 'src'}"]
        self.zig("cc", *flags, *includes, *arguments, cache=cache)
