"""Writes a graph as an ONNX file."""

import json
from importlib.metadata import version
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from qcompile import ir
from qcompile.common.files import staged
from qcompile.errors import QCompileError, look_up
from qcompile.exporters.onnx_writer import Writer
from qcompile.exporters.qonnx_writer import QonnxWriter
from qcompile.frontend.onnx.importer import METADATA_KEY

OPSET, IR_VERSION, PRODUCER = 13, 8, "qcompile"
WRITERS = {"onnx": Writer, "qonnx": QonnxWriter}


def export_onnx(graph: ir.Graph, path: Path, format: str) -> None:
    """`graph` must hold no BatchNorm and no packed bits."""
    writer = look_up("format", format, WRITERS)()
    if path.exists() and not _is_ours(path):
        raise QCompileError(f"{path} exists, and qcompile did not write it; choose another --out")
    inputs = _describe("input", graph.input_shapes, writer)
    outputs = _describe("output", graph.output_shapes, writer)
    names = {}
    for node, info, shape in zip(graph.inputs, inputs, graph.input_shapes, strict=True):
        image = [-1, node.type.channels, *node.type.shape[:2]]
        names[node] = info.name if len(shape) == 3 else writer.add("Reshape", info.name, image)
    for node in graph.nodes:
        if node not in names:
            names[node] = writer.write(node, *(names[source] for source in node.inputs))
    for node, info, shape in zip(graph.outputs, outputs, graph.output_shapes, strict=True):
        writer.add("Reshape", names[node], [-1, *shape])
        writer.nodes[-1].output[0] = info.name

    domains = sorted({node.domain for node in writer.nodes} | {""})
    model = helper.make_model(
        helper.make_graph(
            writer.nodes, "model", inputs, outputs, writer.constants, value_info=writer.shapes
        ),
        opset_imports=[helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
        producer_version=version("qcompile"),
    )
    helper.set_model_props(model, {METADATA_KEY: json.dumps(dict(graph.metadata))})
    with staged(path) as draft:
        draft.write_bytes(onnx.shape_inference.infer_shapes(model).SerializeToString())


def _describe(
    side: str, shapes: tuple[tuple[int, ...], ...], writer: Writer
) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            f"{side}{n if len(shapes) > 1 else ''}", TensorProto.FLOAT, [writer.batch, *shape]
        )
        for n, shape in enumerate(shapes)
    ]


def _is_ours(path: Path) -> bool:
    try:
        return bool(onnx.load_model_from_string(path.read_bytes()).producer_name == PRODUCER)
    except (OSError, DecodeError):
        return False
