"""Reads an ONNX file into the typed IR."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qcompile import ir
from qcompile.errors import QCompileError, unknown_name
from qcompile.frontend.onnx.conversion import Conversion, Refusal
from qcompile.frontend.onnx.inputs import InputShape, fed_inputs, fix_sample_shapes, fixed_batch
from qcompile.frontend.onnx.reading import modernized, read_model

METADATA_KEY = "qcompile"
TRIAL_BATCHES = (2, 3)
"""A batch of one would hide an op that mixes samples, and any one size an op that uses the size."""


def read_onnx(
    path: str | Path, input_shape: InputShape | None = None, outputs: Sequence[str] | None = None
) -> ir.Graph:
    """The file's nodes as IR ops. `qcompile.import_onnx` describes the arguments."""
    model = read_model(Path(path))
    try:
        fix_sample_shapes(model.graph, input_shape)
        metadata = _metadata(model)
        if outputs:  # classes and the like describe the file's own outputs
            metadata = {key: value for key, value in metadata.items() if key == "preprocess"}
        model = modernized(model)
        graph = _convert(model, _chosen_tensors(model.graph, outputs))
        ir.verify(graph)
    except Exception as error:  # a damaged file can break any assumption
        raise QCompileError(f"cannot import {path}: {error}") from error
    return replace(graph, metadata=metadata)


def _metadata(model: onnx.ModelProto) -> dict[str, Any]:
    properties = {entry.key: entry.value for entry in model.metadata_props}
    try:
        return dict(json.loads(properties.get(METADATA_KEY, "{}")))
    except (ValueError, TypeError):
        raise QCompileError(f"its metadata under {METADATA_KEY!r} is not a JSON object") from None


def _chosen_tensors(graph: onnx.GraphProto, chosen: Sequence[str] | None) -> list[str]:
    names = [chosen] if isinstance(chosen, str) else list(chosen or ())
    known = {name for node in graph.node for name in node.output if name}
    known.update(x.name for x in fed_inputs(graph))
    for name in names:
        if name not in known:
            raise unknown_name("tensor", name, known)
    return names


def _convert(model: onnx.ModelProto, outputs: list[str]) -> ir.Graph:
    if batch := fixed_batch(model.graph):
        return Conversion(model, batch).graph(outputs)
    try:
        first, second = (Conversion(model, n, any_batch=True).graph(outputs) for n in TRIAL_BATCHES)
    except Refusal as refusal:
        if not refusal.shapes_mismatch:
            raise
        # Many files declare an open batch, yet have a 1 written into a Reshape.
        return Conversion(model, 1).graph(outputs)
    if not _are_equal(first, second):
        raise QCompileError("what it computes for a sample depends on the size of the batch")
    return first


def _are_equal(first: ir.Graph, second: ir.Graph) -> bool:
    def arrays(graph: ir.Graph) -> list[bytes]:
        fields = (value for node in graph.nodes for value in vars(node.op).values())
        return [value.tobytes() for value in fields if isinstance(value, np.ndarray)]

    return str(first) == str(second) and arrays(first) == arrays(second)
