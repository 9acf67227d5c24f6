"""Convolutions with fewer multiplications, by Winograd's method."""

from qcompile.codegen.microkernels.winograd.kernel import Winograd

__all__ = ["Winograd"]
