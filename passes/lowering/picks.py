"""Computes only the pixels that are read, such as the class token of a transformer's last block."""

from dataclasses import dataclass, replace

from qcompile.ir import Graph, Node, Window, ops
from qcompile.ir.graph import ancestors
from qcompile.ir.rewrite import prune
from qcompile.passes.manager import LoweringPass

LEAST_SAVING = 8  # times fewer pixels; for less, the copies may cost more than they save

Pick = tuple[tuple[int, ...], tuple[int, ...]]
"""Rows and columns."""


@dataclass(frozen=True)
class HoistPicks(LoweringPass):
    """resize(f(x)) -> f(resize(x)), for few pixels and an `f` that makes each pixel on its own"""

    def __call__(self, graph: Graph) -> Graph:
        if not (picks := _picked_nodes(graph)):
            return graph
        new: dict[Node, Node] = {}
        nodes: dict[Node, None] = {}
        for node in graph.nodes:
            inputs = [new[x] for x in node.inputs]
            if node in picks:
                for n in _pixelwise_inputs(node):
                    if node.inputs[n] not in picks:
                        inputs[n] = ops.Resize(*picks[node])(inputs[n])
            is_done = isinstance(node.op, ops.Resize) and node.input in picks
            new[node] = inputs[0] if is_done else node.on(*inputs)
            nodes.update(dict.fromkeys(list(ancestors([new[node]], known=nodes))))
        outputs = tuple(new[node] for node in graph.outputs)
        return prune(replace(graph, nodes=tuple(nodes), outputs=outputs))


def _picked_nodes(graph: Graph) -> dict[Node, Pick]:
    """Those that can make fewer pixels, because all their readers want the same ones."""
    wanted: dict[Node, set[Pick | None]] = {node: set() for node in graph.nodes}
    picks: dict[Node, Pick] = {}
    for node in reversed(graph.nodes):
        if node not in graph.outputs and len(wanted[node]) == 1:
            (pick,) = wanted[node]
            if pick and _can_pick(node, pick):
                picks[node] = pick
        for n, source in enumerate(node.inputs):
            pick = picks[node] if node in picks and n in _pixelwise_inputs(node) else None
            if isinstance(op := node.op, ops.Resize):
                is_few = LEAST_SAVING * node.type.pixels <= source.type.pixels
                pick = (op.rows, op.columns) if is_few else None
            wanted[source].add(pick)
    return picks


def _can_pick(node: Node, pick: Pick) -> bool:
    match op := node.op:
        case ops.Attention():
            return op.bias is None and pick[0] == tuple(range(node.type.shape[0]))
        case ops.Conv():
            return op.window == Window()
        case ops.Elementwise() | ops.Standardize():
            return all(x.type.pixels in (1, node.type.pixels) for x in node.inputs)
    return False


def _pixelwise_inputs(node: Node) -> list[int]:
    if isinstance(node.op, ops.Attention):
        return [0]  # the queries
    return [n for n, x in enumerate(node.inputs) if x.type.pixels > 1]
