"""Conv1d, Conv2d and Linear, described as the one thing that they are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, Codebook, Node, Window, ops
from qcompile.ir.window import NO_PADDING, Padding


@dataclass(frozen=True)
class Geometry:
    """Everything about a weighted layer except its weights."""

    dimensions: int  # 0 for Linear
    window: Window
    groups: int = 1
    padding_mode: str = "zeros"
    margin: Padding = NO_PADDING  # padding in any mode but zeros

    @classmethod
    def of(cls, layer: Any) -> "Geometry":
        if isinstance(layer, nn.Linear):
            return cls(0, Window())
        dimensions = len(layer.kernel_size)
        padding = paired_padding(layer._reversed_padding_repeated_twice)
        zeros = layer.padding_mode == "zeros"
        size, stride, dilation = (
            per_axis(value, dimensions)
            for value in (layer.kernel_size, layer.stride, layer.dilation)
        )
        window = Window(size, stride, padding if zeros else NO_PADDING, dilation)
        return cls(
            dimensions, window, layer.groups, layer.padding_mode, NO_PADDING if zeros else padding
        )

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The layer in PyTorch."""
        if not self.dimensions:
            return functional.linear(x, weight, bias)
        used = slice(2 - self.dimensions, 2)
        padding: Any = self.window.padding[used]
        margin: Any = self.margin[used]
        if self.margin != NO_PADDING:
            x = functional.pad(x, sum(reversed(margin), ()), self.padding_mode)
        elif any(before != after for before, after in padding):
            x, padding = functional.pad(x, sum(reversed(padding), ())), NO_PADDING[used]
        conv = functional.conv1d if self.dimensions == 1 else functional.conv2d
        stride, dilation = self.window.stride[used], self.window.dilation[used]
        return conv(x, weight, bias, stride, [p for p, _ in padding], dilation, self.groups)

    def operand(self, x: Value) -> Node:
        """The layer's input in the IR."""
        kind = f"Conv{self.dimensions}d" if self.dimensions else "Linear"
        supported(x.rank == self.dimensions + 2, f"{kind} on a tensor of {x.rank} dimensions")
        if self.margin == NO_PADDING:
            return x.node
        return pad_by_copying(x.node, self.margin, self.padding_mode)

    def filters(self, weight: Array) -> Array:
        """PyTorch's weights in the IR's axis order."""
        return np.ascontiguousarray(
            weight.reshape(*weight.shape[:2], *self.window.size).transpose(0, 2, 3, 1)
        )

    def op(self, filters: Array | Codebook) -> ops.Conv:
        return ops.Conv(filters, self.window, self.groups)


def per_axis(value: Any, dimensions: int, missing: Any = 1) -> Any:
    """A size, stride or the like for rows and for columns. One dimension means columns."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    return tuple([missing] * (2 - dimensions) + values * (dimensions // len(values)))


def paired_padding(amounts: Any) -> Padding:
    """From `F.pad`'s order, which starts at the last axis."""
    left, right, top, bottom = [*amounts, 0, 0][:4]
    return (top, bottom), (left, right)


def pad_by_copying(x: Node, padding: Padding, mode: str) -> Node:
    numpy_mode: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
    rows, columns = (
        tuple(np.pad(np.arange(length), amounts, numpy_mode).tolist())
        for length, amounts in zip(x.type.shape, padding, strict=False)
    )
    return ops.Resize(rows, columns)(x)
