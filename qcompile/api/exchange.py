"""`import_onnx` and `export`: models from and for other tools."""

from pathlib import Path

from qcompile import ir
from qcompile.exporters import export_onnx
from qcompile.frontend.onnx import import_onnx
from qcompile.passes import run_passes
from qcompile.passes.lowering import FoldBatchNorm, simplifications

__all__ = ["export", "import_onnx"]


def export(graph: ir.Graph, out: str | Path, format: str = "onnx") -> Path:
    """Write `graph` as standard `onnx`, or as `qonnx`, to the file `out`, which is returned."""
    # A runtime would fold scales into the weights, which moves ties; it leaves integer cuts alone.
    passes = simplifications() if format == "onnx" else (FoldBatchNorm(),)
    export_onnx(run_passes(graph, passes), Path(out), format)
    return Path(out)
