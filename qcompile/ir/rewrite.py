"""The one way in which passes rebuild a graph."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from qcompile.errors import QCompileError
from qcompile.ir.graph import Graph, Node, ancestors
from qcompile.ir.verifier import error_at

Shared = Callable[[Node], bool]
"""Tells whether a node has more than one reader, so that absorbing it would repeat its work."""

Rule = Callable[[Node, Shared], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offer each node to `rule`, in order and with its inputs already rewritten.

    The rule returns the node's replacement, or None to keep it. Whatever no output needs
    afterwards is dropped.
    """
    graph = prune(graph)
    old_readers = Counter(source for node in graph.nodes for source in node.inputs)
    old_readers.update(graph.outputs)
    readers: Counter[Node] = Counter()
    rewritten: dict[Node, Node] = {}
    nodes: dict[Node, None] = {}
    for old in graph.nodes:
        try:
            node = old.on(*(rewritten[source] for source in old.inputs))
            new = rule(node, lambda other: readers[other] > 1) or node
        except QCompileError as error:
            raise error_at(graph, old, str(error)) from error
        rewritten[old] = new
        # A node that replaces its own reader has lost that reader.
        readers[new] += old_readers[old] - (new in node.inputs)
        nodes.update(dict.fromkeys(list(ancestors([new], known=nodes))))
    outputs = tuple(rewritten[node] for node in graph.outputs)
    return prune(replace(graph, nodes=tuple(nodes), outputs=outputs))


def prune(graph: Graph) -> Graph:
    """The graph without the nodes that no output needs."""
    live = set(ancestors([*graph.inputs, *graph.outputs]))
    return replace(graph, nodes=tuple(node for node in graph.nodes if node in live))
