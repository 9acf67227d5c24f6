"""`import_onnx` and `export`: models from and for other tools."""

from collections.abc import Sequence
from pathlib import Path

from qcompile import ir
from qcompile.exporters import export_onnx
from qcompile.frontend.onnx import InputShape, read_onnx
from qcompile.passes import run_passes
from qcompile.passes.lowering import Decompose, RecogniseQuantizers, simplifications


def import_onnx(
    path: str | Path, input_shape: InputShape | None = None, outputs: Sequence[str] | None = None
) -> ir.Graph:
    """The graph in a float, QDQ or QONNX file. It runs at any batch size, whatever the file's.

    `input_shape` fills in the sizes that the file leaves open: one sample's shape, such as
    `(3, 320, 320)`, or a list with one for each input. `outputs` names tensors of the file to
    compute in place of its own outputs.
    """
    # A file may quantize in plain float ops, and `inspect` and `quantize` need to see that.
    return run_passes(read_onnx(path, input_shape, outputs), [RecogniseQuantizers()])


def export(graph: ir.Graph, out: str | Path, format: str = "onnx") -> Path:
    """Write `graph` as standard `onnx`, or as `qonnx`, to the file `out`, which is returned."""
    # A runtime would fold scales into the weights, which moves ties; it leaves integer cuts alone.
    passes = simplifications() if format == "onnx" else (Decompose(),)
    export_onnx(run_passes(graph, passes), Path(out), format)
    return Path(out)
