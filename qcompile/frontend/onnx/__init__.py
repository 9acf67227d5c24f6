"""ONNX and QONNX files, in and out."""

from qcompile.frontend.onnx.exporter import export_onnx
from qcompile.frontend.onnx.importer import import_onnx

__all__ = ["export_onnx", "import_onnx"]
