"""Writes each IR op in standard ONNX. Every tensor is a float32 NCHW batch, integers included."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qcompile.errors import QCompileError
from qcompile.ir import Array, Codebook, Node, Op, Window, ops
from qcompile.ir.window import NO_PADDING

_AXES = (2, 3, 1)  # ONNX's, for the IR's rows, columns and channels
_NAMESAKES: dict[type[Op], str] = {
    ops.Add: "Add",
    ops.Divide: "Div",
    ops.Erf: "Erf",
    ops.Exp: "Exp",
    ops.Floor: "Floor",
    ops.Log: "Log",
    ops.Maximum: "Max",
    ops.Multiply: "Mul",
    ops.Nearest: "Round",
    ops.Sigmoid: "Sigmoid",
    ops.Sqrt: "Sqrt",
}
"""The ops that are one ONNX op with no attributes."""


class Writer:
    batch: int | str = "batch"

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.shapes: list[onnx.ValueInfoProto] = []

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """The name of a new node's output. An input that is not a name is made a constant."""
        name = f"{op_type.lower()}{len(self.nodes)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def write(self, node: Node, *inputs: str) -> str:
        """The name of the node's result, given those of its inputs."""
        if type(node.op) in _NAMESAKES:
            return self.add(_NAMESAKES[type(node.op)], *inputs)
        x = inputs[0] if inputs else ""
        match op := node.op:
            case ops.Conv():
                return self.add(
                    "Conv", x, self.weight(node, op), group=op.groups, **_geometry(op.window)
                )
            case ops.Affine():
                x = x if (op.scale == 1).all() else self.add("Mul", x, by_channel(op.scale))
                return self.add("Add", x, by_channel(op.shift)) if op.shift.any() else x
            case ops.Clip():
                return (
                    self.add("Relu", x)
                    if (op.lo, op.hi) == (0, np.inf)
                    else self.add("Clip", x, float(op.lo), float(op.hi))
                )
            case ops.Leaky():
                return self.add("PRelu", x, by_channel(op.slope))
            case ops.DivideBy():
                return self.add("Div", x, by_channel(op.divisor))
            case ops.Select():
                return self.add("Where", self.add("Cast", x, to=TensorProto.BOOL), *inputs[1:])
            case ops.SumChannels():
                return self.add("ReduceSum", x, [1])
            case ops.MatMul():
                matrices = (self.add("Transpose", each, perm=(0, 2, 3, 1)) for each in inputs)
                return self.add("Transpose", self.add("MatMul", *matrices), perm=(0, 3, 1, 2))
            case ops.TopK():
                return self._top_k(op, x)
            case ops.Resample():
                return self._resample(node, op, x)
            case ops.Rearrange():
                return self._rearrange(node, op, x)
            case ops.Softmax():
                return self.add("LogSoftmax" if op.log else "Softmax", x, axis=1)
            case ops.Threshold():
                return self.threshold(node, op, x)
            case ops.Round():
                return self.round(node, op, x)
            case ops.Decode():  # a code is held as its level
                return x
            case ops.Pooling():
                return self._pool(node, op, x)
            case ops.Constant():
                return self.constant(op.values.transpose(2, 0, 1)[None])
            case ops.Reshape():
                return self.add("Reshape", x, [-1, op.shape[2], *op.shape[:2]])
            case ops.Take():
                return self.add("Gather", x, op.channels, axis=1)
            case ops.Concat():
                return self._concat(node, op, inputs)
            case ops.Pad():
                rows, columns, channels = op.padding
                return self.add(
                    "Pad", x, np.array([(0, 0), channels, rows, columns]).T.ravel(), float(op.value)
                )
        raise QCompileError(f"the op {op.name} has no form in ONNX")

    def weight(self, node: Node, op: ops.Conv) -> str:
        values = op.values.transpose(0, 3, 1, 2)
        if not isinstance(op.weight, Codebook):
            return self.constant(values)
        fits_bytes = np.array_equal(values.astype(np.int8), values)
        return self.add(
            "Cast", values.astype(np.int8) if fits_bytes else values, to=TensorProto.FLOAT
        )

    def threshold(self, node: Node, op: ops.Threshold, x: str) -> str:
        """By comparisons, since ONNX's Sign gives 0 for 0."""
        x = self.add("Mul", x, by_channel(op.sign)) if (op.sign < 0).any() else x
        level: str | float = float(op.levels[0])
        for cuts, higher in zip(np.sort(op.cuts).T, op.levels[1:], strict=True):
            level = self.add(
                "Where", self.add("GreaterOrEqual", x, by_channel(cuts)), float(higher), level
            )
        return str(level)

    def round(self, node: Node, op: ops.Round, x: str) -> str:
        return self.add("Round", self.add("Clip", x, float(op.lo), float(op.hi)))

    def _pool(self, node: Node, op: ops.Pooling, x: str) -> str:
        if isinstance(op, ops.AdaptivePool) and op.size == (1, 1):
            return self.add("GlobalAveragePool" if op.mean else "GlobalMaxPool", x)
        if isinstance(op, ops.MaxPool) and _is_plain(op.window):
            return self.add("MaxPool", x, **_geometry(op.window))
        if (
            isinstance(op, ops.AvgPool)
            and _is_plain(op.window)
            and op.counted in (NO_PADDING, op.window.padding)
        ):
            return self.add(
                "AveragePool",
                x,
                count_include_pad=int(op.counted != NO_PADDING),
                **_geometry(op.window),
            )
        # Any other is taken one axis at a time, from a table of each output's inputs.
        for axis, length in enumerate(node.input.type.shape[:2]):
            spans = op.spans(axis, length)
            if op.averages:
                shares = (
                    np.array([np.isin(range(length), span) for span in spans])
                    / np.c_[op.divisors(axis, length)]
                )
                x = self._mix(x, axis, shares)
            else:
                table = np.array([np.resize(span, max(map(len, spans))) for span in spans])
                x = self.add(
                    "Gather", x, table[:, 0] if table.shape[1] == 1 else table, axis=axis + 2
                )
                x = (
                    x
                    if table.shape[1] == 1
                    else self.add("ReduceMax", x, axes=[axis + 3], keepdims=0)
                )
        return x

    def _resample(self, node: Node, op: ops.Resample, x: str) -> str:
        for axis, length in enumerate(node.input.type.shape[:2]):
            indices, weights = op.taps(axis)
            shares = np.zeros((len(indices), length), np.float32)
            np.add.at(shares, (np.arange(len(indices))[:, None], indices), weights)
            x = self._mix(x, axis, shares)
        return x

    def _mix(self, x: str, axis: int, shares: Array) -> str:
        """Weighted sums of rows or of columns, from a matrix [outputs, inputs]."""
        if np.array_equal(shares, np.eye(len(shares))):
            return x
        return self.add("MatMul", x, shares.T) if axis else self.add("MatMul", shares, x)

    def _top_k(self, op: ops.TopK, x: str) -> str:
        values = self.add("TopK", x, [op.count], axis=1)
        self.nodes[-1].output.append(indices := f"{values}_indices")
        return self.add("Cast", indices, to=TensorProto.FLOAT) if op.indices else values

    def _concat(self, node: Node, op: ops.Concat, inputs: Sequence[str]) -> str:
        """A constant has one sample, so it is repeated to match the others."""
        parts = dict(zip(inputs, node.inputs, strict=True))
        constants = {name for name, part in parts.items() if isinstance(part.op, ops.Constant)}
        if constants and (batched := [name for name in inputs if name not in constants]):
            batch = self.add("Slice", self.add("Shape", batched[0]), [0], [1])
            shape = self.add("Concat", batch, [1, 1, 1], axis=0)
            inputs = [self.add("Expand", x, shape) if x in constants else x for x in inputs]
        return self.add("Concat", *inputs, axis=_AXES[op.axis])

    def _rearrange(self, node: Node, op: ops.Rearrange, x: str) -> str:
        """As a transpose of the loops if it reads each element once, and otherwise by a table."""
        height, width, channels = node.input.type.shape
        strides = np.array([width, 1, height * width])  # of a sample in ONNX's order
        loops = [
            (n, int(strides @ step)) for n, step in op.channels + op.rows + op.columns if n > 1
        ]
        outermost_first = sorted(range(len(loops)), key=lambda loop: -loops[loop][1])
        sizes = [loops[loop][0] for loop in outermost_first]
        is_dense = all(
            loops[loop][1] == prod(sizes[n + 1 :]) for n, loop in enumerate(outermost_first)
        )
        if is_dense and prod(sizes) == height * width * channels:
            order = [0, *(np.argsort(outermost_first) + 1).tolist()]
            x = self.add("Transpose", self.add("Reshape", x, [-1, *sizes]), perm=order)
            return self.add("Reshape", x, [-1, op.shape[2], *op.shape[:2]])
        pixel, channel = np.divmod(op.sources(node.input.type.shape), channels)
        table = (channel * height * width + pixel).transpose(2, 0, 1)
        return self.add("Gather", self.add("Flatten", x), table, axis=1)


def by_channel(values: Array) -> Array:
    return values.astype(np.float32).reshape(-1, 1, 1)


def _is_plain(window: Window) -> bool:
    """ONNX Runtime pools only with less padding than the window's size."""
    fits = all(max(pair) < size for pair, size in zip(window.padding, window.size, strict=True))
    return fits and window.dilation == (1, 1)


def _geometry(window: Window) -> dict[str, Any]:
    dilation = {} if window.dilation == (1, 1) else {"dilations": window.dilation}
    pads = np.array(window.padding).T.ravel().tolist()
    return {"kernel_shape": window.size, "strides": window.stride, "pads": pads, **dilation}
