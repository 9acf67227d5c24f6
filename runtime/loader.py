"""Loads a qcompile build. This one file needs only NumPy, and each build has a copy of it.

module = load("path/to/build", threads=1)
y = module(x)
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import platform
import sys
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1
MANIFEST, LIBRARY = "manifest.json", "libmodel.so"
_FLOAT32 = np.dtype(np.float32)
_OF_LINUX = {"os": "linux", "library": LIBRARY, "program": "run"}
"""What a manifest means if it does not say."""


class ModuleError(ValueError):
    """A build cannot be loaded here, or was given the wrong input."""


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def manifest_checksum(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return digest(json.dumps(rest, sort_keys=True).encode())


def checked_file(folder: str | Path, manifest: dict[str, Any], name: str) -> Path:
    """A library that was cut short would crash the process that loads it."""
    path = Path(folder) / name
    try:
        intact = digest(path.read_bytes()) == manifest["files"][name]
    except OSError as error:
        raise ModuleError(f"{folder} is not a whole build: {error}") from error
    if not intact:
        raise ModuleError(f"{path} was cut short or changed after it was built; build it again")
    return path


def read_manifest(folder: str | Path) -> dict[str, Any]:
    path = Path(folder) / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = manifest["version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ModuleError(f"{folder} is not a qcompile build: {error}") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ModuleError(
            f"{path} has format version {version}, but this loader reads up to version "
            f"{FORMAT_VERSION}; use the build's own model.py, or upgrade qcompile"
        )
    if manifest.get("checksum") != manifest_checksum(manifest):
        raise ModuleError(f"{path} was edited after it was built; build it again")
    return _OF_LINUX | manifest


def host_architecture() -> str:
    """`x86_64`, `aarch64` or `arm`: this process's, which on a 64-bit kernel may be 32-bit."""
    machine = platform.machine().lower()
    if machine.startswith(("arm", "aarch64")):
        return "aarch64" if sys.maxsize > 2**32 else "arm"
    return "x86_64" if machine == "amd64" else machine


def host_system() -> str:
    """As `--os` names it."""
    return {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)


def _as_floats(x: Any) -> Any:
    array = np.asarray(x)
    if array.dtype.kind != "f":  # raw pixels would run, and give nonsense
        raise ModuleError(
            f"expected floats, scaled and normalised as in training; got {array.dtype}. "
            "run_pixels takes an image's bytes"
        )
    return np.ascontiguousarray(array, np.float32)


def check_inputs(inputs: tuple[Any, ...], shapes: list[tuple[int, ...]]) -> list[Any]:
    """The inputs as contiguous float32 batches of one size."""
    arrays = list(map(_as_floats, inputs))
    if [x.shape[1:] for x in arrays] != shapes or len({len(x) for x in arrays}) > 1:
        expected = " and ".join(f"({', '.join(['N', *map(str, shape)])})" for shape in shapes)
        found = " and ".join(str(x.shape) for x in arrays) or "none"
        raise ModuleError(f"expected input of shape {expected}, got {found}")
    return arrays


class _Photo(ctypes.Structure):
    _fields_ = (
        ("pixels", ctypes.c_void_p),
        ("width", ctypes.c_int),
        ("height", ctypes.c_int),
        ("pixel_bytes", ctypes.c_int),
        ("row_bytes", ctypes.c_size_t),
    )


class Module:
    """A loaded model: NumPy in and out, in PyTorch's axis order, at any batch size."""

    def __init__(self, folder: str | Path, threads: int = 1) -> None:
        self.manifest = manifest = read_manifest(folder)
        self.input_shapes = [tuple(shape) for shape in manifest["inputs"]]
        self.output_shapes = [tuple(shape) for shape in manifest["outputs"]]
        if (manifest["architecture"], manifest["os"]) != (host_architecture(), host_system()):
            raise ModuleError(
                f"{folder} was built for {manifest['target']} ({manifest['os']}), and this machine "
                f"is {host_architecture()} ({host_system()}); `qcompile run` may emulate it"
            )
        self._library = library = _open_library(checked_file(folder, manifest, manifest["library"]))
        get_model = library[f"qc_get_{manifest['name']}"]
        get_model.restype = ctypes.c_void_p
        library.qc_last_error.restype = ctypes.c_char_p
        self._instance = ctypes.c_void_p()
        self._model = ctypes.c_void_p(get_model())
        self._check(library.qc_create(self._model, int(threads), ctypes.byref(self._instance)))
        # Not at exit, when a daemon thread may still be inside the module.
        weakref.finalize(self, _release, library, self._instance).atexit = False
        self._inputs = (ctypes.c_void_p * len(self.input_shapes))()
        self._outputs = (ctypes.c_void_p * len(self.output_shapes))()
        self._run_floats, self._lock = library.qc_run, threading.Lock()
        _modules.add(self)

    def __call__(self, *inputs: Any) -> Any:
        """The output, or a tuple if the model has several."""
        # A small model takes less time than the general check, so the usual call has its own.
        x = inputs[0] if len(inputs) == 1 else None
        is_ready = type(x) is np.ndarray and x.dtype is _FLOAT32 and x.flags.c_contiguous
        if not (is_ready and [x.shape[1:]] == self.input_shapes):  # type: ignore[union-attr]
            inputs = tuple(check_inputs(inputs, self.input_shapes))
        return self._run(self._run_floats, inputs)

    def run_pixels(self, images: Any) -> Any:
        """The same from uint8 images [N, height, width, channels], normalised as in training."""
        array, (channels, height, width) = np.ascontiguousarray(images), self._image_shape()
        if array.dtype != np.uint8 or array.shape[1:] != (height, width, channels):
            raise ModuleError(
                f"expected uint8 images of shape (N, {height}, {width}, {channels}), "
                f"got {array.dtype} of {array.shape}"
            )
        return self._run(self._run_bytes, (array,))

    def fit_photo(self, photo: Any) -> Any:
        """A uint8 photo [height, width, channels] of any size, resized and cropped as the model was
        evaluated. `run_pixels` takes a batch of these."""
        array, (channels, height, width) = np.ascontiguousarray(photo), self._image_shape()
        if array.dtype != np.uint8 or array.shape[2:] != (channels,):
            raise ModuleError(
                f"expected a uint8 photo of shape (height, width, {channels}), "
                f"got {array.dtype} of {array.shape}"
            )
        if not hasattr(self._library, "qc_fit_photo"):
            raise ModuleError("this build is older than fit_photo; build it again")
        rows, columns, _ = array.shape
        source = _Photo(array.ctypes.data, columns, rows, channels, columns * channels)
        fitted = np.empty((height, width, channels), np.uint8)
        result = ctypes.c_void_p(_address(fitted))
        self._check(self._library.qc_fit_photo(self._model, ctypes.byref(source), result, None))
        return fitted

    def _image_shape(self) -> tuple[int, ...]:
        if not self.manifest["takes_pixels"]:
            raise ModuleError(
                "this model's input is not one image with known preprocessing; "
                "if it is an image, build it again with --mean and --std, or mean= and std="
            )
        return self.input_shapes[0]

    def _run_bytes(self, instance: Any, inputs: Any, *rest: Any) -> int:
        return self._library.qc_run_pixels(instance, ctypes.c_void_p(inputs[0]), *rest)

    def _run(self, function: Callable[..., int], arrays: tuple[Any, ...]) -> Any:
        batch, inputs, outputs, results = len(arrays[0]), self._inputs, self._outputs, []
        with self._lock:
            for number, shape in enumerate(self.output_shapes):
                results.append(result := np.empty((batch, *shape), _FLOAT32))
                outputs[number] = batch and _address(result)
            for number, array in enumerate(arrays):
                inputs[number] = batch and _address(array)
            if batch and function(self._instance, inputs, outputs, ctypes.c_size_t(batch)):
                self._check(1)
        return results[0] if len(results) == 1 else tuple(results)

    def _check(self, status: int) -> None:
        if status:
            raise ModuleError(self._library.qc_last_error().decode())


def load(folder: str | Path = Path(__file__).parent, threads: int = 1) -> Module:
    """The build in `folder`; by default, the one that this file is in."""
    return Module(folder, threads)


def _address(array: Any) -> int:
    try:  # several times quicker than the general way, but only for a writable array
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except TypeError:
        return int(array.ctypes.data)


def _open_library(path: Path) -> ctypes.CDLL:
    """The system caches libraries by name; a new name makes it see a rebuilt one."""
    with tempfile.TemporaryDirectory() as scratch:
        alias = path.resolve()  # Windows lets nobody replace a library that is loaded
        if sys.platform != "win32":
            alias = Path(scratch) / f"{uuid.uuid4().hex}{path.suffix}"
            alias.symlink_to(path.resolve())
        try:
            return ctypes.CDLL(str(alias))
        except OSError as error:
            raise ModuleError(str(error).replace(str(alias), f"cannot load {path}")) from None


def _release(library: ctypes.CDLL, instance: ctypes.c_void_p) -> None:
    library.qc_destroy(instance)
    if sys.platform == "win32":
        ctypes.windll.kernel32.FreeLibrary(ctypes.c_void_p(library._handle))
    else:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


def _unlock_after_fork() -> None:
    for module in _modules:
        module._lock = threading.Lock()


_modules: weakref.WeakSet[Module] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unlock_after_fork)
