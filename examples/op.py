"""An op with its own kernel: qcompile train --model examples/op.py:model, then build with
--plugin examples/op.py, which makes the op and its kernel known."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from qcompile.codegen.kernels import Lanes, elementwise_kernel
from qcompile.codegen.tir import Expr, like, maximum
from qcompile.frontend.torch.value import Value
from qcompile.ir import Array, Node, ops


@dataclass(frozen=True, eq=False)
class Softsign(ops.Elementwise):
    """x / (knee + |x|)"""

    name = "softsign"
    knee: float = 1.0

    def evaluate(self, node: Node, x: Array) -> Array:
        return x / (np.float32(self.knee) + np.abs(x))


@elementwise_kernel(Softsign)
def softsign_kernel(lanes: Lanes, op: Softsign, node: Node, x: Expr) -> Expr:
    """`x` is a vector in registers. This becomes part of the kernel that made it."""
    return x / (like(x, op.knee) + maximum(x, like(x, 0) - x))


class SoftsignLayer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / (2 + x.abs())

    def freeze(self, x: Value) -> Value:
        return x.then(Softsign(knee=2))


def model(shape: tuple[int, ...], classes: int) -> nn.Module:
    hidden = nn.Linear(int(np.prod(shape)), 32)
    return nn.Sequential(nn.Flatten(), hidden, SoftsignLayer(), nn.Linear(32, classes))
