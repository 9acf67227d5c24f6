"""One description for convolutions and Linear, which is a convolution with a 1x1 window."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from qcompile.frontend.decompositions.resampling import transposed_convolution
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
    is_transposed: bool = False  # its weights are then as `filters_first` gives them
    output_padding: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, layer: Any) -> "Geometry":
        """A layer's, read as its forward reads it, since its attributes may have been edited."""
        if isinstance(known := getattr(layer, "geometry", None), Geometry):
            return known
        if isinstance(layer, nn.Linear):
            return cls(0, Window())
        names = ("weight", "stride", "padding", "dilation", "groups")
        arguments = {name: getattr(layer, name) for name in names}
        function = "conv1d" if isinstance(layer, nn.Conv1d) else "conv2d"
        if layer.padding_mode == "zeros":
            return cls.of_call(function, arguments)
        margin = paired_padding(layer._reversed_padding_repeated_twice)
        unpadded = cls.of_call(function, arguments | {"padding": 0})
        return replace(unpadded, padding_mode=layer.padding_mode, margin=margin)

    @classmethod
    def of_call(cls, function: str, arguments: dict[str, Any]) -> "Geometry":
        """That of `F.linear` or a convolution, with arguments by name."""
        if function == "linear":
            return cls(0, Window())
        dimensions = int(function[-2])
        size = per_axis(tuple(arguments["weight"].shape[2:]), dimensions)
        stride, dilation = (
            per_axis(arguments.get(k, 1), dimensions) for k in ("stride", "dilation")
        )
        padding = arguments.get("padding", 0)
        if padding == "same":
            totals = [(n - 1) * step for n, step in zip(size, dilation, strict=True)]
        else:
            totals = [2 * n for n in per_axis(0 if padding == "valid" else padding, dimensions, 0)]
        rows, columns = ((total // 2, total - total // 2) for total in totals)
        window = Window(size, stride, (rows, columns), dilation)
        geometry = cls(dimensions, window, arguments.get("groups", 1))
        if "transpose" not in function:
            return geometry
        extra = per_axis(arguments.get("output_padding", 0), dimensions, 0)
        return replace(geometry, is_transposed=True, output_padding=extra)

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The layer in PyTorch. As everywhere, dimension 1 holds the channels."""
        if not self.dimensions and x.dim() == 2:
            return functional.linear(x, weight, bias)
        if not self.dimensions:
            return functional.linear(x.movedim(1, -1), weight, bias).movedim(-1, 1)
        used = slice(2 - self.dimensions, 2)
        padding: Any = self.window.padding[used]
        margin: Any = self.margin[used]
        stride, dilation = self.window.stride[used], self.window.dilation[used]
        if self.is_transposed:
            function = getattr(functional, f"conv_transpose{self.dimensions}d")
            amounts = [p for p, _ in padding], self.output_padding[used]
            weight = filters_first(weight, self.groups)  # which is its own inverse
            return function(x, weight, bias, stride, *amounts, self.groups, dilation)
        if self.margin != NO_PADDING:
            x = functional.pad(x, sum(reversed(margin), ()), self.padding_mode)
        elif any(before != after for before, after in padding):
            x, padding = functional.pad(x, sum(reversed(padding), ())), NO_PADDING[used]
        conv = functional.conv1d if self.dimensions == 1 else functional.conv2d
        return conv(x, weight, bias, stride, [p for p, _ in padding], dilation, self.groups)

    def operand(self, x: Value) -> Node:
        """The layer's input in the IR."""
        fits = x.rank == self.dimensions + 2 or not self.dimensions
        supported(fits, f"Conv{self.dimensions}d on a tensor of {x.rank} dimensions")
        if self.margin == NO_PADDING:
            return x.node
        return pad_by_copying(x.node, self.margin, self.padding_mode)

    def filters(self, weight: Array) -> Array:
        """PyTorch's weights in the IR's axis order."""
        return np.ascontiguousarray(
            weight.reshape(*weight.shape[:2], *self.window.size).transpose(0, 2, 3, 1)
        )

    def op(self, filters: Array | Codebook) -> Callable[[Node], Node]:
        if not self.is_transposed:
            return ops.Conv(filters, self.window, self.groups)
        return lambda x: transposed_convolution(
            x, filters, self.window, self.groups, self.output_padding
        )


def filters_first(weight: Tensor, groups: int) -> Tensor:
    """A transposed convolution's weights as [outputs, inputs per group, ...], as others' are."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def layer_arguments(
    function: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of a call of `F.linear` or a convolution, by name."""
    last = (
        ("output_padding", "groups", "dilation")
        if "transpose" in function
        else ("dilation", "groups")
    )
    names = ("input", "weight", "bias", "stride", "padding", *last)
    return dict(zip(names, args, strict=False), **kwargs)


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
