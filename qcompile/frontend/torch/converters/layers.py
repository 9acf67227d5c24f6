"""Layers."""

from collections.abc import Callable
from typing import Any

from qcompile.errors import QCompileError
from qcompile.frontend.torch.geometry import Geometry, filters_first, layer_arguments
from qcompile.frontend.torch.network import LAYER_FUNCTIONS
from qcompile.frontend.torch.value import Value, converts, supported, to_array
from qcompile.ir import Node, ops


def weighted_layer(function: str, *args: Any, **kwargs: Any) -> Value | Node:
    arguments = layer_arguments(function, args, kwargs)
    x, weight, bias = arguments.pop("input"), arguments["weight"], arguments.get("bias")
    fixed = not any(isinstance(value, Value) for value in arguments.values())
    supported(fixed, "a layer whose weights depend on the input")
    if not weight.isfinite().all():
        raise QCompileError("its weights are not finite")
    geometry = Geometry.of_call(function, arguments)
    weight = filters_first(weight, geometry.groups) if geometry.is_transposed else weight
    filters = geometry.filters(to_array(weight) if weight.dim() > 1 else to_array(weight)[None])

    def apply(operand: Value) -> Node:
        conv = geometry.op(filters)(geometry.operand(operand))
        return conv if bias is None else ops.Affine(shift=to_array(bias))(conv)

    return apply(x) if geometry.dimensions else x.with_channels_at(-1, apply)


def _converter(function: str) -> Callable[..., Value | Node]:
    return lambda *args, **kwargs: weighted_layer(function, *args, **kwargs)


for _name in LAYER_FUNCTIONS:
    converts(_name)(_converter(_name))


@converts("dropout", "dropout1d", "dropout2d", "alpha_dropout", "feature_alpha_dropout")
def dropout(
    input: Value, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Value:
    supported(not (training and train) or p == 0, "dropout that stays on in eval mode")
    return input
