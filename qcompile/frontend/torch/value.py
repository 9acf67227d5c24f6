"""A tensor on its way into the IR."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir import Array, Node, Op, ops
from qcompile.ir.types import channels_last_shape

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Value:
    """An IR node, and the shape that one sample of it has in PyTorch."""

    node: Node
    shape: tuple[int, ...]

    @property
    def rank(self) -> int:
        """As PyTorch counts it, with the batch."""
        return len(self.shape) + 1

    def then(self, *steps: Op) -> "Value":
        """The result of ops that keep the shape."""
        node = self.node
        for step in steps:
            node = step(node)
        return Value(node, self.shape)

    def reshaped(self, shape: tuple[int, ...]) -> "Value":
        wanted = channels_last_shape(shape)
        same = wanted == self.node.type.shape
        return Value(self.node if same else ops.Reshape(wanted)(self.node), shape)

    def ir_axis(self, dim: int) -> int:
        """The IR's axis for a PyTorch dimension."""
        supported(dim % self.rank != 0, "working across the batch")
        supported(self.rank <= 4, "a tensor of more than four dimensions")
        return 2 if dim % self.rank == 1 else dim % self.rank - self.rank + 2


CONVERTERS: dict[str | type, Callable[..., Any]] = {}
"""By op name or module class. Each takes PyTorch's arguments, after the module if there is one.

It returns a `Value`, or a node that is shaped as PyTorch's result.
"""


def converts(*keys: str | type) -> Callable[[F], F]:
    def register(converter: F) -> F:
        CONVERTERS.update(dict.fromkeys(keys, converter))
        return converter

    return register


def supported(condition: object, what: str) -> None:
    if not condition:
        raise QCompileError(f"{what} is not supported")


def to_array(tensor: Tensor) -> Array:
    """A copy, so that further training cannot change a frozen graph."""
    return tensor.detach().float().cpu().numpy().copy()
