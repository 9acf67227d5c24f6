"""The one way in which passes rebuild a graph."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from qcompile.errors import describe
from qcompile.ir.graph import Graph, Node, Op, ancestors
from qcompile.ir.types import require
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
            require(isinstance(new, Node), f"the rule returned {type(new).__name__}, not a node")
        except Exception as error:
            raise error_at(graph, old, describe(error)) from error
        rewritten[old] = new
        # A node that replaces its own reader has lost that reader.
        readers[new] += old_readers[old] - (new in node.inputs)
        nodes.update(dict.fromkeys(list(ancestors([new], known=nodes))))
    outputs = tuple(rewritten[node] for node in graph.outputs)
    return prune(replace(graph, nodes=tuple(nodes), outputs=outputs))


def match(node: Node, *kinds: type[Op]) -> list[Node] | None:
    """`node`, its first input, that one's and so on, if their ops are of these kinds in turn."""
    chain = [node]
    for _ in kinds[1:]:
        chain += chain[-1].inputs[:1]
    return (
        chain
        if len(chain) == len(kinds) and all(map(isinstance, (n.op for n in chain), kinds))
        else None
    )


def prune(graph: Graph) -> Graph:
    """The graph without the nodes that no output needs."""
    live = set(ancestors([*graph.inputs, *graph.outputs]))
    return replace(graph, nodes=tuple(node for node in graph.nodes if node in live))
