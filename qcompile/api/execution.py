"""Runs a build through its `run` program: natively, or under QEMU if this CPU cannot."""

import json
import logging
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from qcompile import runtime
from qcompile.codegen.targets import find_architecture, runs_here
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.runtime.loader import LIBRARY, check_inputs, checked_file, host_architecture

log = logging.getLogger(__name__)


class Runner:
    """Called like a `runtime.Module`."""

    def __init__(self, folder: str | Path, threads: int = 1) -> None:
        self.manifest = runtime.read_manifest(folder)
        self.input_shapes = [tuple(shape) for shape in self.manifest["inputs"]]
        self.output_shapes = [tuple(shape) for shape in self.manifest["outputs"]]
        checked_file(folder, self.manifest, LIBRARY)
        program = [
            str(checked_file(folder, self.manifest, "run").resolve()),
            "--threads",
            str(threads),
        ]
        self._command = (
            [*_emulator(self.manifest), *program] if is_foreign(self.manifest) else program
        )

    def __call__(self, *inputs: Array, trace: Path | None = None) -> Any:
        """With `trace`, every step's buffers are written to that file, sample after sample."""
        arrays = check_inputs(inputs, self.input_shapes)
        with tempfile.TemporaryDirectory() as scratch:
            sources = [Path(scratch) / f"input{n}" for n in range(len(arrays))]
            results = [Path(scratch) / f"output{n}" for n in range(len(self.output_shapes))]
            for array, path in zip(arrays, sources, strict=True):
                array.tofile(path)
            self._run(*(["--trace", str(trace)] if trace else []), *sources, *results)
            outputs = tuple(
                np.fromfile(path, np.float32).reshape(len(arrays[0]), *shape)
                for path, shape in zip(results, self.output_shapes, strict=True)
            )
        return outputs[0] if len(outputs) == 1 else outputs

    def time(self, seconds: float, profile: bool = False) -> dict[str, Any]:
        return json.loads(self._run("--time", str(seconds), *(["--profile"] if profile else [])))

    def _run(self, *arguments: str | Path) -> str:
        result = subprocess.run([*self._command, *arguments], capture_output=True, text=True)
        if result.returncode:
            reason = result.stderr.strip().removeprefix("error: ")
            raise QCompileError(
                reason or f"the build's program ended with status {result.returncode}"
            )
        return result.stdout


def is_foreign(manifest: dict[str, Any]) -> bool:
    """Whether a build needs QEMU here. A native CPU that lacks a feature refuses it instead."""
    if manifest["architecture"] != host_architecture():
        return True
    return manifest["architecture"] != "x86_64" and not runs_here(
        manifest["architecture"], manifest["features"]
    )


def open_build(folder: str | Path, threads: int = 1) -> runtime.Module | Runner:
    if is_foreign(runtime.read_manifest(folder)):
        return Runner(folder, threads)
    return runtime.load(folder, threads)


def _emulator(manifest: dict[str, Any]) -> list[str]:
    architecture = manifest["architecture"]
    known = find_architecture(architecture)
    libraries, package = (
        f"/usr/{architecture}-linux-gnu{known.abi}",
        f"libc6-{known.debian_name}-cross",
    )
    qemu = shutil.which(f"qemu-{architecture}") or shutil.which(f"qemu-{architecture}-static")
    if not qemu:
        raise QCompileError(
            f"running a build for {manifest['target']} here needs qemu-{architecture}; "
            f"on Debian: apt install qemu-user {package}"
        )
    log.info("running the %s build under QEMU", manifest["target"])
    return [qemu, "-cpu", "max", "-L", libraries]
