"""Reads ONNX and QONNX files into the IR."""

from qcompile.frontend.onnx.importer import import_onnx

__all__ = ["import_onnx"]
