"""Which function writes the kernel of each op. A user's op registers one in the same way."""

from collections.abc import Callable
from typing import Any, TypeVar

from qcompile.errors import QCompileError
from qcompile.ir import Op

F = TypeVar("F", bound=Callable[..., Any])


class Registry(dict[type[Op], Callable[..., Any]]):
    """A decorator that takes classes of ops. Subclasses share their base's kernel."""

    def __call__(self, *kinds: type[Op]) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.update(dict.fromkeys(kinds, function))
            return function

        return register

    def covers(self, op: Op) -> bool:
        return isinstance(op, tuple(self))

    def function_for(self, op: Op) -> Callable[..., Any]:
        if not self.covers(op):
            raise QCompileError(
                f"there is no kernel for the op {op.name}; give it one, or a `decompose` method"
            )
        return next(self[kind] for kind in type(op).__mro__ if kind in self)


elementwise_kernel = Registry()
"""For `function(lanes, op, node, *inputs)`, which gives a vector of results from vectors of inputs.
It is fused into the kernel before it."""

row_kernel = Registry()
"""For `function(k, step, op, y)`, which makes one row and hands its blocks to `finish`. Elementwise
ops are fused into it, and it may be fused into the convolution after it."""

tiled_kernel = Registry()
"""For `function(k, step, op)`, which hands every block to `finish` inside `k.tasks`. Elementwise
ops are fused into it."""

tensor_kernel = Registry()
"""For `function(k, step, op)`, which writes all of `step.writes` inside `k.tasks`."""


def ops_with_kernels() -> set[type[Op]]:
    return {*elementwise_kernel, *row_kernel, *tiled_kernel, *tensor_kernel}
