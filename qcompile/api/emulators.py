"""The command that runs a build's program here: directly, or under whatever can emulate it."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from qcompile.codegen.targets import find_architecture, runs_here
from qcompile.codegen.targets.cortex_m import PROCESSORS
from qcompile.errors import QCompileError
from qcompile.runtime.loader import host_architecture, host_system

log = logging.getLogger(__name__)

Manifest = dict[str, Any]
Launcher = Callable[[Sequence[str]], list[str]]
"""From the arguments of a build's `run` program to the whole command."""

_DEBIAN_WINE = "/usr/lib/wine"


class MissingEmulator(QCompileError):
    """The build could run here, if a program were installed."""


def is_foreign(manifest: Manifest) -> bool:
    """Whether a build needs an emulator here. An x86 CPU that lacks a feature just refuses it."""
    return manifest["os"] != host_system() or _is_other_cpu(manifest)


def _is_other_cpu(manifest: Manifest) -> bool:
    architecture = manifest["architecture"]
    if architecture != host_architecture():
        return True
    return architecture != "x86_64" and not runs_here(architecture, manifest["features"])


def launcher(manifest: Manifest, program: Path) -> Launcher:
    if manifest["os"] == "bare-metal":
        return _on_board(manifest, program)
    prefix = _prefix(manifest) if is_foreign(manifest) else []
    return lambda arguments: [*prefix, str(program), *arguments]


def _prefix(manifest: Manifest) -> list[str]:
    system, architecture = manifest["os"], manifest["architecture"]
    if system == "web":
        return [_find(manifest, ["node"], "nodejs")]
    if system == "windows" and not _is_other_cpu(manifest):
        wine = _find(manifest, ["wine64", "wine"], "wine64")
        # With a folder of its own, it leaves the user's Wine as it is.
        prefix = Path.home() / ".cache" / "qcompile" / "wine"
        prefix.mkdir(parents=True, exist_ok=True)
        settings = f"WINEPREFIX={prefix}", "WINEDEBUG=-all", "WINEDLLOVERRIDES=mscoree,mshtml="
        return ["env", *settings, wine]
    if system not in ("linux", "android") or host_system() != "linux":
        raise QCompileError(
            f"this machine cannot emulate {manifest['target']} with {system}; copy the build to "
            f"such a device, and use its {manifest['program']} there"
        )
    if not _is_other_cpu(manifest):  # Android's program is static
        return []
    known = find_architecture(architecture)
    names = [f"qemu-{architecture}", f"qemu-{architecture}-static"]
    qemu = _find(manifest, names, f"qemu-user libc6-{known.debian_name}-cross")
    return [qemu, "-cpu", known.qemu_cpu, "-L", f"/usr/{architecture}-linux-gnu{known.abi}"]


def _on_board(manifest: Manifest, program: Path) -> Launcher:
    qemu = _find(manifest, ["qemu-system-arm"], "qemu-system-arm")
    machine = [qemu, *PROCESSORS[manifest["cpu"]].board.options, "-kernel", str(program)]
    quiet = ["-display", "none", "-monitor", "none", "-serial", "none", "-nic", "none"]

    def command(arguments: Sequence[str]) -> list[str]:
        settings = ["enable=on", "target=native", *(f"arg={word}" for word in arguments)]
        return [*machine, *quiet, "-semihosting-config", ",".join(settings)]

    return command


def _find(manifest: Manifest, names: Sequence[str], packages: str) -> str:
    search = os.pathsep.join([*os.get_exec_path(), _DEBIAN_WINE])
    for path in filter(None, (shutil.which(name, path=search) for name in names)):
        log.info("running the %s build under %s", manifest["target"], Path(path).name)
        return path
    raise MissingEmulator(
        f"running a build for {manifest['target']} ({manifest['os']}) here needs {names[0]}; "
        f"on Debian: apt install {packages}"
    )
