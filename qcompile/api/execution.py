"""Runs a build through its `run` program: natively, or under an emulator."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from qcompile import runtime
from qcompile.api.emulators import is_foreign, launcher
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.runtime.loader import check_inputs, checked_file

TRACE = "trace"


class Runner:
    """Called like a `runtime.Module`."""

    def __init__(self, folder: str | Path, threads: int = 1) -> None:
        self.manifest = manifest = runtime.read_manifest(folder)
        self.input_shapes = [tuple(shape) for shape in manifest["inputs"]]
        self.output_shapes = [tuple(shape) for shape in manifest["outputs"]]
        self.remarks = ""
        """What the program last wrote beside its results."""
        checked_file(folder, manifest, manifest["library"])
        program = checked_file(folder, manifest, manifest["program"]).resolve()
        if threads > 1 and manifest["os"] in ("bare-metal", "web"):
            raise QCompileError(f"a build for {manifest['target']} runs on one thread")
        self._launch = launcher(manifest, program)
        self._options = ["--threads", str(threads)] if threads > 1 else []

    def __call__(self, *inputs: Array, trace: Path | None = None) -> Any:
        """With `trace`, every step's buffers are written to that file, sample after sample."""
        arrays = check_inputs(inputs, self.input_shapes)
        sources = [f"input{n}" for n in range(len(arrays))]
        results = [f"output{n}" for n in range(len(self.output_shapes))]
        with tempfile.TemporaryDirectory() as temporary:
            scratch = Path(temporary)
            for array, name in zip(arrays, sources, strict=True):
                array.tofile(scratch / name)
            self._run([*sources, *results, *(["--trace", TRACE] if trace else [])], scratch)
            if trace:
                shutil.move(scratch / TRACE, trace)
            outputs = tuple(
                np.fromfile(scratch / name, np.float32).reshape(len(arrays[0]), *shape)
                for name, shape in zip(results, self.output_shapes, strict=True)
            )
        return outputs[0] if len(outputs) == 1 else outputs

    def time(self, seconds: float, profile: bool = False) -> dict[str, Any]:
        return json.loads(self._run(["--time", str(seconds), *(["--profile"] if profile else [])]))

    def _run(self, arguments: list[str], folder: Path | None = None) -> str:
        command = self._launch([*self._options, *arguments])
        # Into a file, since a pipe would stay open for as long as Wine's server lingers.
        with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as remarks:
            status = subprocess.call(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=printed, stderr=remarks
            )
            printed.seek(0)
            remarks.seek(0)
            self.remarks = remarks.read().strip()
            if status:
                reason = self.remarks.removeprefix("error: ")
                raise QCompileError(reason or f"the build's program ended with status {status}")
            return printed.read()


def open_build(folder: str | Path, threads: int = 1) -> runtime.Module | Runner:
    if is_foreign(runtime.read_manifest(folder)):
        return Runner(folder, threads)
    return runtime.load(folder, threads)
