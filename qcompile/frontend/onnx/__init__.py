"""Reads ONNX and QONNX files into the IR."""

from qcompile.frontend.onnx.importer import read_onnx
from qcompile.frontend.onnx.inputs import InputShape

__all__ = ["InputShape", "read_onnx"]
