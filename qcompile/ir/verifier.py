"""The rules of a whole graph. Each op's own rule is checked when its node is made."""

from qcompile.ir.graph import Graph, Node
from qcompile.ir.printer import format_graph
from qcompile.ir.types import IRError, TensorType, channels_last_shape, require

MOST_NODES = 100_000


def verify(graph: Graph) -> None:
    """Raise `IRError`, with the offending op marked, unless the graph is well formed."""
    require(graph.inputs and graph.outputs, "a graph needs an input and an output")
    require(len(graph.nodes) <= MOST_NODES, f"a graph may have at most {MOST_NODES:,} nodes")
    require(len(graph.outputs) == len(graph.output_shapes), "each output needs one shape")
    defined: set[Node] = set()
    for node in graph.nodes:
        if node in defined:
            raise error_at(graph, node, "this node is listed twice")
        if not defined.issuperset(node.inputs):
            raise error_at(graph, node, "an input is not defined before this node")
        defined.add(node)
    for node, shape in zip(graph.outputs, graph.output_shapes, strict=True):
        require(node in defined, "an output is not one of the graph's nodes")
        expected = TensorType(channels_last_shape(shape))
        if node.type != expected:
            raise error_at(graph, node, f"this output should be {expected}")


def error_at(graph: Graph, node: Node, message: str) -> IRError:
    return IRError(f"{message}\n{format_graph(graph, node, message)}")
