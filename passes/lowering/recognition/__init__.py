"""Finds the quantizers that a model wrote for itself in floats, by what they compute."""

from qcompile.passes.lowering.recognition.layers import RecogniseQuantizers
from qcompile.passes.lowering.recognition.levels import DropUnreachedZero

__all__ = ["DropUnreachedZero", "RecogniseQuantizers"]
