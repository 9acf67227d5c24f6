"""The typed IR that `freeze` produces and `build` consumes."""

from qcompile.ir import ops
from qcompile.ir.codebook import Codebook
from qcompile.ir.graph import Graph, Node, Op
from qcompile.ir.interpreter import interpret
from qcompile.ir.rewrite import Shared, match, rewrite
from qcompile.ir.storage import load, save
from qcompile.ir.summary import summarize
from qcompile.ir.types import F32, Array, Bits, Code, Float, Int, IRError, TensorType
from qcompile.ir.verifier import verify
from qcompile.ir.window import Window

__all__ = [
    "F32",
    "Array",
    "Bits",
    "Code",
    "Codebook",
    "Float",
    "Graph",
    "IRError",
    "Int",
    "Node",
    "Op",
    "Shared",
    "TensorType",
    "Window",
    "interpret",
    "load",
    "match",
    "ops",
    "rewrite",
    "save",
    "summarize",
    "verify",
]
