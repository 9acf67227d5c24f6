"""From a PyTorch CNN to a tiny, fast low-bit program for x86 and ARM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcompile.errors import QCompileError

if TYPE_CHECKING:
    from qcompile.api.building import build
    from qcompile.api.exchange import export, import_onnx
    from qcompile.api.freezing import freeze
    from qcompile.api.preparation import prepare
    from qcompile.api.quantizing import quantize
    from qcompile.api.tuning import tune
    from qcompile.api.verification import verify
    from qcompile.methods import Method
    from qcompile.quantizers import calibrate

    __version__: str

__all__ = [
    "Method",
    "QCompileError",
    "__version__",
    "build",
    "calibrate",
    "export",
    "freeze",
    "import_onnx",
    "prepare",
    "quantize",
    "tune",
    "verify",
]

# Imported on first use, so that the runtime and --help load neither torch nor TVM.
_HOMES = {
    "Method": "methods",
    "build": "api.building",
    "calibrate": "quantizers",
    "export": "api.exchange",
    "freeze": "api.freezing",
    "import_onnx": "api.exchange",
    "prepare": "api.preparation",
    "quantize": "api.quantizing",
    "tune": "api.tuning",
    "verify": "api.verification",
}
_PACKAGES = {
    "codegen",
    "data",
    "ir",
    "methods",
    "models",
    "passes",
    "quantizers",
    "runtime",
    "training",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("qcompile")
    if name in _PACKAGES:
        return import_module(f"qcompile.{name}")
    if name in _HOMES:
        return getattr(import_module(f"qcompile.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
