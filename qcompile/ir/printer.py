"""Graphs as text."""

from __future__ import annotations

from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from qcompile.ir.graph import Graph, Node

LONGEST_LIST = 4


def format_graph(graph: Graph, marked: Node | None = None, message: str = "") -> str:
    """One line per node. With `marked`, only the lines near it, and `message` beneath it."""
    labels = {node: f"%{number}" for number, node in enumerate(graph.nodes)}
    lines = [_format_node(node, labels) for node in graph.nodes]
    lines.append("return " + ", ".join(labels.get(node, "%?") for node in graph.outputs))
    if marked in labels:
        at = graph.nodes.index(marked)
        lines = [*lines[max(0, at - 5) : at + 1], f"^^^ {message}", *lines[at + 1 : at + 3]]
    return "\n".join(lines)


def _format_node(node: Node, labels: dict[Node, str]) -> str:
    op: Any = node.op
    arguments = [labels.get(source, "%?") for source in node.inputs]
    for field in fields(op):
        text = _format_value(getattr(op, field.name))
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if default is MISSING or text != _format_value(default):
            arguments.append(f"{field.name}={text}")
    comment = ": ".join(filter(None, [node.name, node.note]))
    line = f"{labels[node]} = {op.name}({', '.join(arguments)}) : {node.type}"
    return f"{line}  # {comment}" if comment else line


def _format_value(value: object) -> str:
    if isinstance(value, np.ndarray):
        if value.size > LONGEST_LIST:
            return f"{value.dtype}[{'x'.join(map(str, value.shape))}]"
        return "[" + ", ".join(f"{item:g}" for item in value.flat) + "]"
    if isinstance(value, tuple) and len(value) > LONGEST_LIST:
        return f"({value[0]}, {value[1]}, ..., {value[-1]})"
    return str(value)
