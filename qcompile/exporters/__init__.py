"""Writes a graph as an ONNX or QONNX file."""

from qcompile.exporters.saving import export_onnx

__all__ = ["export_onnx"]
