"""Pools."""

from qcompile.frontend.onnx.axes import shaped_like
from qcompile.frontend.onnx.call import Call, converts
from qcompile.frontend.onnx.converters.windows import sliding_window
from qcompile.frontend.onnx.tensors import Operand, moved, real
from qcompile.frontend.torch.converters.pooling import rounded_up
from qcompile.frontend.torch.value import Value
from qcompile.ir import Window, ops
from qcompile.ir.window import NO_PADDING


@converts("MaxPool")
def max_pool(call: Call, x: Operand) -> Operand:
    op = ops.MaxPool(_window(call, x))
    return moved(x, lambda value: shaped_like(value, op(value.node)))


@converts("AveragePool")
def average_pool(call: Call, x: Operand) -> Value:
    stated = sliding_window(call, x, call.get("kernel_shape")).padding
    op = ops.AvgPool(_window(call, x), stated if call.get("count_include_pad") else NO_PADDING)
    return shaped_like(x, op(real(x).node))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call, x: Operand) -> Value:
    node = ops.AdaptivePool((1, 1), mean="Average" in call.kind)(real(x).node)
    return Value(node, (x.shape[0], *[1] * len(x.shape[1:])))


def _window(call: Call, x: Operand) -> Window:
    window = sliding_window(call, x, call.get("kernel_shape"))
    return rounded_up(window, real(x)) if call.get("ceil_mode") else window
