"""Graphs on disk: `graph.json` for the structure and `graph.safetensors` for the arrays."""

import hashlib
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from qcompile.errors import QCompileError, check_format
from qcompile.ir.codebook import Codebook
from qcompile.ir.graph import Graph, Node, Op
from qcompile.ir.streams import Stream
from qcompile.ir.types import Array, require
from qcompile.ir.verifier import MOST_NODES, verify
from qcompile.ir.window import Window

FORMAT_VERSION = 1
STRUCTURE, ARRAYS = "graph.json", "graph.safetensors"
LARGEST_STRUCTURE = 2**26


def save(graph: Graph, folder: str | Path) -> None:
    folder = Path(folder)
    arrays: dict[str, Array] = {}
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    document = {
        "version": FORMAT_VERSION,
        "nodes": [
            {
                "op": node.op.name,
                "inputs": [numbers[source] for source in node.inputs],
                "name": node.name,
                "note": node.note,
                "fields": _encode_fields(node.op, arrays),
            }
            for node in graph.nodes
        ],
        "outputs": [numbers[node] for node in graph.outputs],
        "output_shapes": graph.output_shapes,
        "metadata": dict(graph.metadata),
    }
    folder.mkdir(parents=True, exist_ok=True)
    data = safetensors.save(arrays)
    (folder / ARRAYS).write_bytes(data)
    sealed = {**document, "checksum": checksum(document, data)}
    (folder / STRUCTURE).write_text(json.dumps(sealed, allow_nan=False))


def checksum(document: dict[str, Any], data: bytes) -> str:
    """Of what the JSON says, not of its spacing or line ends."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode() + data).hexdigest()


def load(folder: str | Path) -> Graph:
    path = Path(folder) / STRUCTURE
    try:
        require(path.stat().st_size <= LARGEST_STRUCTURE, f"it exceeds {LARGEST_STRUCTURE:,} bytes")
        document = json.loads(path.read_bytes())
        check_format(path, document["version"], FORMAT_VERSION)
        data = path.with_name(ARRAYS).read_bytes()
        intact = document.pop("checksum", None) == checksum(document, data)
        require(intact, "it was cut short or edited, and no longer matches its checksum")
        require(len(document["nodes"]) <= MOST_NODES, f"it has over {MOST_NODES:,} nodes")
        arrays = safetensors.load(data)
        nodes: list[Node] = []
        for entry in document["nodes"]:
            op = _op_named(entry["op"])(**_decode_fields(entry["fields"], arrays))
            inputs = (nodes[number] for number in entry["inputs"])
            nodes.append(op(*inputs, name=entry["name"], note=entry["note"]))
        outputs = tuple(nodes[number] for number in document["outputs"])
        shapes = _decode(document["output_shapes"], arrays)
        graph = Graph(tuple(nodes), outputs, shapes, document["metadata"])
        verify(graph)
    except Exception as error:  # whatever a foreign file makes an op's constructor raise
        raise QCompileError(f"cannot read the graph in {folder}: {error}") from error
    return graph


def _op_named(name: str) -> type[Op]:
    remedy = "if it is your own, import its file first, or name that with --plugin"
    require(name in Op.by_name, f"unknown op {name!r}; {remedy}")
    return Op.by_name[name]


def _encode_fields(instance: Any, arrays: dict[str, Array]) -> dict[str, Any]:
    return {f.name: _encode(getattr(instance, f.name), arrays) for f in fields(instance)}


def _encode(value: Any, arrays: dict[str, Array]) -> Any:
    match value:
        case np.ndarray():
            key = str(len(arrays))
            arrays[key] = np.ascontiguousarray(value)
            return {"array": key}
        case Codebook():
            return {"codebook": _encode((value.stream, value.shape, value.levels), arrays)}
        case Stream():
            return {"stream": _encode_fields(value, arrays)}
        case Window():
            return {"window": _encode_fields(value, arrays)}
        case tuple():
            return [_encode(item, arrays) for item in value]
        case np.generic():
            return _encode(value.item(), arrays)
        case float() if not np.isfinite(value):
            return {"float": str(value)}
    return value


def _decode_fields(encoded: dict[str, Any], arrays: dict[str, Array]) -> dict[str, Any]:
    return {name: _decode(value, arrays) for name, value in encoded.items()}


def _decode(value: Any, arrays: dict[str, Array]) -> Any:
    match value:
        case {"array": key}:
            return arrays[key]
        case {"codebook": parts}:
            return Codebook.unpack(*_decode(parts, arrays))
        case {"stream": encoded}:
            return Stream(**_decode_fields(encoded, arrays))
        case {"window": encoded}:
            return Window(**_decode_fields(encoded, arrays))
        case {"float": text}:
            return float(text)
        case list():
            return tuple(_decode(item, arrays) for item in value)
    return value
