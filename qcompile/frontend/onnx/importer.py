"""Reads an ONNX file into the typed IR."""

import json
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from qcompile import ir
from qcompile.errors import QCompileError
from qcompile.frontend.onnx import elementwise, layers, movement, quantization
from qcompile.frontend.onnx.tensors import (
    CONVERTERS,
    Call,
    Operand,
    Stepped,
    constant,
    real,
    varies,
)
from qcompile.frontend.torch.value import Value, supported
from qcompile.ir.types import MOST_VALUES
from qcompile.ir.verifier import MOST_NODES

__all__ = ["elementwise", "import_onnx", "layers"]  # importing them registers their ops

OLDEST_OPSET = 9
STANDARD_DOMAINS = ("", "ai.onnx")
METADATA_KEY = "qcompile"
_WITH_SUBGRAPHS = {"If", "Loop", "Scan", "SequenceMap"}


def import_onnx(path: str | Path) -> ir.Graph:
    """The graph in a float, QDQ or QONNX file. It runs at any batch size, whatever the file's."""
    model = _read(Path(path))
    opset = next((x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS), 0)
    if opset < OLDEST_OPSET:
        raise QCompileError(f"{path} uses opset {opset}; the oldest supported is {OLDEST_OPSET}")
    stored = {tensor.name for tensor in model.graph.initializer}
    shapes = {x.name: _shape(x) for x in model.graph.input if x.name not in stored}
    inputs = {name: Value(ir.ops.Input(shape[1:])(), shape[1:]) for name, shape in shapes.items()}
    if not inputs:
        raise QCompileError(f"{path} has no input")
    batch = max(shape[0] for shape in shapes.values())
    calls = [
        Call(node, node.name or f"{node.op_type}_{n}", opset, batch)
        for n, node in enumerate(model.graph.node)
    ]
    calls = _needed(calls, {x.name for x in model.graph.output})
    _check_ops(calls, set(inputs))

    where = "its constants"
    try:
        values: dict[str, Any] = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
        values |= inputs
        for call in calls:
            where = f"node {call.name!r} ({call.proto.op_type})"
            results = _convert(call, [values[name] if name else None for name in call.proto.input])
            values.update(zip(call.proto.output, results, strict=False))
        where = "its outputs"
        outputs = [real(values[x.name]) for x in model.graph.output]
        graph = ir.Graph.of(
            [x.node for x in inputs.values()], [x.node for x in outputs], [x.shape for x in outputs]
        )
        ir.verify(graph)
        where = "its metadata"
        properties = {entry.key: entry.value for entry in model.metadata_props}
        return replace(graph, metadata=dict(json.loads(properties.get(METADATA_KEY, "{}"))))
    except Exception as error:  # a foreign file can break any assumption of a converter
        cause = f"there is no tensor {error}" if isinstance(error, KeyError) else error
        raise QCompileError(f"cannot import {path}: {cause}\n  in {where}") from error


def _read(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise QCompileError(f"{path} is cut short, or is not an ONNX file") from None
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise QCompileError(f"{path} is cut short, or is not an ONNX file")
    supported(len(model.graph.node) <= MOST_NODES, f"a file of over {MOST_NODES:,} nodes")
    folder = path.resolve().parent
    attributes = (a.t for node in model.graph.node for a in node.attribute if a.HasField("t"))
    for tensor in filter(
        external_data_helper.uses_external_data, [*model.graph.initializer, *attributes]
    ):
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        if not (folder / location).resolve().is_relative_to(folder):
            raise QCompileError(
                f"{path} keeps {tensor.name!r} in {location!r}, outside its own folder"
            )
    try:
        onnx.load_external_data_for_model(model, str(folder))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise QCompileError(f"cannot read the external data of {path}: {error}") from error
    return model


def _shape(info: onnx.ValueInfoProto) -> tuple[int, ...]:
    tensor = info.type.tensor_type
    sizes = [dimension.dim_value for dimension in tensor.shape.dim]
    if tensor.elem_type != onnx.TensorProto.FLOAT or len(sizes) < 2 or min(sizes[1:]) < 1:
        raise QCompileError(
            f"the input {info.name!r} must be a float32 batch whose other sizes are fixed"
        )
    supported(
        max(1, sizes[0]) * prod(sizes[1:]) <= MOST_VALUES,
        f"an input of over {MOST_VALUES:,} values",
    )
    return max(1, sizes[0]), *sizes[1:]


def _needed(calls: list[Call], outputs: set[str]) -> list[Call]:
    needed = []
    for call in reversed(calls):
        if outputs.intersection(call.proto.output):
            outputs.update(filter(None, call.proto.input))
            needed.append(call)
    return needed[::-1]


def _check_ops(calls: list[Call], varying: set[str]) -> None:
    """Any standard op may work on constants, since it is evaluated here."""
    unsupported = []
    for call in calls:
        kind, domain = str(call.proto.op_type), str(call.proto.domain)  # bytes, if damaged
        on_input = kind != "Shape" and not varying.isdisjoint(call.proto.input)
        varying.update(call.proto.output if on_input else ())
        if kind in quantization.OPS:
            known = domain in quantization.DOMAINS
        else:
            foldable = onnx.defs.has(kind) and kind not in _WITH_SUBGRAPHS and "Random" not in kind
            known = domain in STANDARD_DOMAINS and (kind in CONVERTERS if on_input else foldable)
        if not known:
            unsupported.append(f"\n  {call.name}: {'.'.join(filter(None, [domain, kind]))}")
    if unsupported:
        raise QCompileError("these nodes' ops are not supported:" + "".join(unsupported))


def _convert(call: Call, inputs: list[Any]) -> list[Operand]:
    kind = call.proto.op_type
    if kind == "Shape" and varies(inputs[0]):
        return [np.array([call.batch, *inputs[0].shape])[call.get("start") : call.get("end")]]
    _check_growth(kind, inputs, call.batch)
    if any(map(varies, inputs)) or kind in (*quantization.OPS, "DequantizeLinear", "Identity"):
        result = CONVERTERS[kind](call, *inputs)
        return result if isinstance(result, list) else [result]
    arrays = [None if x is None else constant(x) for x in inputs]
    if kind in movement.REARRANGEMENTS and isinstance(weight := inputs[0], Stepped):
        parts = (call.evaluate(x, *arrays[1:]) for x in (weight.integers, weight.scale))
        return [
            Stepped(integers, scale, weight.levels) for integers, scale in zip(*parts, strict=True)
        ]
    return list(call.evaluate(*arrays))


def _check_growth(kind: str, inputs: list[Any], batch: int) -> None:
    """A few bytes can ask these ops for any amount of memory."""
    size = 0.0
    if kind in ("ConstantOfShape", "Expand", "Tile"):
        size = np.prod(constant(inputs[-1]), dtype=float) * (
            prod(inputs[0].shape) * batch if kind == "Tile" else 1
        )
    elif kind == "Range":
        start, stop, step = (float(constant(x)) for x in inputs)
        size = (stop - start) / step
    supported(size <= MOST_VALUES, f"a tensor of over {MOST_VALUES:,} values")
