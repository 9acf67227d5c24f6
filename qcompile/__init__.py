"""From a PyTorch CNN to a tiny, fast low-bit program for x86 and ARM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcompile.errors import QCompileError

if TYPE_CHECKING:
    from qcompile.api.building import build
    from qcompile.api.exchange import export, import_onnx
    from qcompile.api.preparation import prepare
    from qcompile.frontend.torch.freezer import freeze
    from qcompile.methods import Method
    from qcompile.quantizers import calibrate

__all__ = [
    "Method",
    "QCompileError",
    "build",
    "calibrate",
    "export",
    "freeze",
    "import_onnx",
    "prepare",
]

# Imported on first use, so that the runtime and --help load neither torch nor TVM.
_HOMES = {
    "Method": "methods",
    "build": "api.building",
    "calibrate": "quantizers",
    "export": "api.exchange",
    "freeze": "frontend.torch.freezer",
    "import_onnx": "api.exchange",
    "prepare": "api.preparation",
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
    if name in _PACKAGES:
        return import_module(f"qcompile.{name}")
    if name in _HOMES:
        return getattr(import_module(f"qcompile.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
