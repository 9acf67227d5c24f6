"""Products of two activations. Each row of a tensor is a matrix of columns by channels."""

from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Node, Op
from qcompile.ir.ops.arithmetic import Add, Affine, Softmax
from qcompile.ir.ops.movement import Constant
from qcompile.ir.ops.rearrangement import Loop, Rearrange
from qcompile.ir.types import Array, Float, TensorType, require

QUERIES, KEYS, VALUES = range(3)


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """[rows, n, k] times [rows, k, m] gives [rows, n, m]."""

    name = "matmul"
    is_exact = False

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        a.expect(Float)
        b.expect(Float)
        require(b.shape[:2] == (a.shape[0], a.channels), f"cannot multiply {a} by {b}")
        return TensorType((*a.shape[:2], b.channels))

    def evaluate(self, node: Node, a: Array, b: Array) -> Array:
        return a @ b


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """`softmax(queries @ keys.T * scale + bias) @ values`, for each head of each row.

    The columns are the tokens, and the result has the heads' channels side by side. In its input,
    a head's channels begin at `start + head * stride`, so all three can be read from one tensor.
    """

    name = "attention"
    is_exact = False
    depths: tuple[int, int, int]  # of a head's queries, keys and values, as are the next two
    starts: tuple[int, int, int] = (0, 0, 0)
    strides: tuple[int, int, int] = (0, 0, 0)
    heads: int = 1
    scale: float = 1.0
    bias: Array | None = None  # [1 or rows, 1 or heads, queries, keys]

    def infer(self, *inputs: TensorType) -> TensorType:
        require(len(inputs) == 3, f"expected 3 inputs, got {len(inputs)}")
        queries, keys, values = inputs
        for x, start, stride, depth in zip(
            inputs, self.starts, self.strides, self.depths, strict=True
        ):
            x.expect(Float)
            stop = start + (self.heads - 1) * stride + depth
            require(min(start, stride) >= 0 < depth and stop <= x.channels, f"it reads outside {x}")
        rows, tokens, _ = queries.shape
        fits = keys.shape[:2] == values.shape[:2] and keys.shape[0] == rows
        fits = fits and self.depths[QUERIES] == self.depths[KEYS]
        require(fits, f"{queries} cannot attend to {keys} and {values}")
        if self.bias is not None:
            shapes = [(r, h, tokens, keys.shape[1]) for r in (1, rows) for h in (1, self.heads)]
            require(self.bias.shape in shapes, f"a bias of shape {self.bias.shape}")
        return TensorType((rows, tokens, self.heads * self.depths[VALUES]))

    def channels(self, side: int) -> Array:
        """[heads, depth]: where the queries, keys or values lie in their input."""
        firsts = self.starts[side] + self.strides[side] * np.arange(self.heads)
        return firsts[:, None] + np.arange(self.depths[side])

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        q, k, v = (x[..., self.channels(n)].swapaxes(2, 3) for n, x in enumerate(inputs))
        q, k, v = map(np.ascontiguousarray, (q, k, v))
        scores = (q * np.float32(self.scale)) @ k.swapaxes(3, 4)
        shares = Softmax().evaluate(node, scores if self.bias is None else scores + self.bias)
        return (shares @ v).swapaxes(2, 3).reshape(len(q), *node.type.shape)

    def decompose(self, node: Node) -> Node:
        q, k, v = (self.by_head(side, x) for side, x in enumerate(node.inputs))
        turned = Rearrange(k.rows, k.channels, k.columns, k.start)
        scores = Affine(self.scale)(MatMul()(q(node.inputs[QUERIES]), turned(node.inputs[KEYS])))
        rows, tokens, _ = node.type.shape
        if self.bias is not None:
            spread = np.broadcast_to(self.bias, (rows, self.heads, *self.bias.shape[2:]))
            scores = Add()(scores, Constant(spread.reshape(scores.type.shape).copy())())
        result = MatMul()(Softmax()(scores), v(node.inputs[VALUES]))
        channels = (self.heads, (1, 0, 0)), (self.depths[VALUES], (0, 0, 1))
        return Rearrange(((rows, (self.heads, 0, 0)),), ((tokens, (0, 1, 0)),), channels)(result)

    def by_head(self, side: int, x: Node) -> Rearrange:
        """What gives each head's queries, keys or values a row of their own."""
        height, width, _ = x.type.shape
        rows: tuple[Loop, ...] = (height, (1, 0, 0)), (self.heads, (0, 0, self.strides[side]))
        channels = ((self.depths[side], (0, 0, 1)),)
        return Rearrange(rows, ((width, (0, 1, 0)),), channels, (0, 0, self.starts[side]))


def compact_bias(bias: Array) -> Array:
    """Without the rows or heads that only repeat the first."""
    for axis in (0, 1):
        first = bias.take([0], axis)
        bias = first if (bias == first).all() else bias
    return np.ascontiguousarray(bias, np.float32)


def multiplications(node: Node) -> int:
    """Of a `MatMul` or an `Attention`, for one sample."""
    if isinstance(op := node.op, Attention):
        pairs = op.heads * node.type.pixels * node.inputs[KEYS].type.shape[1]
        return pairs * (op.depths[KEYS] + op.depths[VALUES])
    return node.type.pixels * node.type.channels * node.input.type.channels
