"""Runs of monotonic ops, which is what a threshold can absorb or be moved across."""

from collections.abc import Callable, Iterable

from qcompile.ir import Array, Node, ops

QUANTIZERS = (ops.Threshold, ops.Round)


def is_monotonic(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.op.is_monotonic


def is_rising(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.op.is_rising


def chain_to(last: Node, belongs: Callable[[Node], bool]) -> list[Node]:
    """The longest run of one-input nodes that ends in `last`, in execution order."""
    chain = [last]
    while belongs(chain[-1].input):
        chain.append(chain[-1].input)
    return chain[::-1]


def replay(chain: Iterable[Node], x: Node) -> Node:
    for node in chain:
        x = node.on(x)
    return x


def evaluate_chain(chain: Iterable[Node], values: Array) -> Array:
    for node in chain:
        values = node.op.evaluate(node, values)
    return values
