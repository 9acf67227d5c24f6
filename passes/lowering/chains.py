"""Runs of monotonic ops, which is what a threshold can absorb or be moved across."""

from collections.abc import Callable, Iterable

from qcompile.ir import Array, Node, ops

QUANTIZERS = (ops.Threshold, ops.Round)


def is_monotonic(node: Node) -> bool:
    """Whether each channel's result only rises, or only falls, as its input rises."""
    return isinstance(node.op, ops.Affine) or is_rising(node)


def is_rising(node: Node) -> bool:
    match node.op:
        case ops.Affine(scale=slope) | ops.Leaky(slope=slope) | ops.Threshold(sign=slope):
            return bool((slope >= 0).all())
    return isinstance(node.op, ops.Clip | ops.Round)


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
