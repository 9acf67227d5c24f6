"""The immutable SSA graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from qcompile.ir.interpreter import interpret
from qcompile.ir.printer import format_graph
from qcompile.ir.types import Array, IRError, TensorType, channels_last_shape


class Op:
    """An operation: a frozen dataclass of constants, with a type rule and a NumPy meaning.

    Calling it on nodes makes a node: `Clip(0, 6)(x)`.
    """

    by_name: ClassVar[dict[str, type[Op]]] = {}
    name: ClassVar[str]

    infer: Callable[..., TensorType]
    """The result's type from the inputs' types; raises `IRError` if they are unacceptable."""
    evaluate: Callable[..., Array]
    """The result from the node and its inputs' values, each [batch, height, width, channels]."""

    @property
    def is_exact(self) -> bool:
        """True if a kernel must give the interpreter's floats to the bit.

        It is false for sums, whose order is free, and for series. `verify` allows for rounding.
        """
        return True

    def decompose(self, node: Node) -> Node | None:
        """The same result from other ops on `node.inputs`. An op that has this needs no kernel."""
        return None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Op.by_name[cls.name] = cls

    def __call__(self, *inputs: Node, name: str = "", note: str = "") -> Node:
        return Node(self, inputs, name, note)


@dataclass(frozen=True, eq=False)
class Node:
    """An op applied to earlier nodes, and the tensor that results."""

    op: Op
    inputs: tuple[Node, ...] = field(repr=False)
    name: str = ""  # the module path that it came from
    note: str = ""  # why a pass left it this way
    type: TensorType = field(init=False)

    def __post_init__(self) -> None:
        try:
            inferred = self.op.infer(*(node.type for node in self.inputs))
        except IRError as error:
            raise IRError(f"{self.op.name}: {error}") from None
        object.__setattr__(self, "type", inferred)

    @property
    def input(self) -> Node:
        return self.inputs[0]

    def on(self, *inputs: Node) -> Node:
        """The same op on other inputs."""
        return self if inputs == self.inputs else replace(self, inputs=inputs)


@dataclass(frozen=True, eq=False)
class Input(Op):
    """One of the model's arguments; `shape` is a sample's, in PyTorch's axis order."""

    name = "input"
    shape: tuple[int, ...]

    def infer(self) -> TensorType:
        return TensorType(channels_last_shape(self.shape))


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order. `metadata` is JSON that travels with the model."""

    nodes: tuple[Node, ...] = field(repr=False)
    outputs: tuple[Node, ...] = field(repr=False)
    output_shapes: tuple[tuple[int, ...], ...]  # a sample's, in PyTorch's axis order
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        output_shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> Graph:
        """The graph that computes `outputs`, which are shaped CxHxW unless stated."""
        if output_shapes is None:
            output_shapes = [(node.type.channels, *node.type.shape[:2]) for node in outputs]
        return cls(tuple(ancestors([*inputs, *outputs])), tuple(outputs), tuple(output_shapes))

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if isinstance(node.op, Input))

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(node.op.shape for node in self.nodes if isinstance(node.op, Input))

    def users(self) -> dict[Node, list[Node]]:
        """For each node, those that read it, once per reading."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                users[source].append(node)
        return users

    def __call__(self, *inputs: Array) -> Any:
        """Interpret the graph, with the conventions of a compiled module."""
        return interpret(self, *inputs)

    def __str__(self) -> str:
        return format_graph(self)


def ancestors(roots: Iterable[Node], known: Container[Node] = ()) -> Iterator[Node]:
    """`roots` and all that they depend on, inputs before users, stopping at `known` nodes."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
