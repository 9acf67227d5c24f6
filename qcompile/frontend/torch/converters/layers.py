"""Layers."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.frontend.torch.geometry import Geometry, layer_arguments
from qcompile.frontend.torch.network import LAYER_FUNCTIONS
from qcompile.frontend.torch.value import Value, converts, supported, to_array
from qcompile.ir import Node, ops


def weighted_layer(function: str, *args: Any, **kwargs: Any) -> Value | Node:
    arguments = layer_arguments(function, args, kwargs)
    x, bias = arguments.pop("input"), arguments.get("bias")
    fixed = not any(isinstance(value, Value) for value in arguments.values())
    supported(fixed, "a layer whose weights depend on the input")
    if not np.isfinite(weight := to_array(arguments["weight"])).all():
        raise QCompileError("its weights are not finite")
    geometry = Geometry.of_call(function, arguments)

    def apply(operand: Value) -> Node:
        conv = geometry.op(geometry.filters(weight))(geometry.operand(operand))
        return conv if bias is None else ops.Affine(shift=to_array(bias))(conv)

    return apply(x) if geometry.dimensions else x.with_channels_at(-1, apply)


for _name in LAYER_FUNCTIONS:
    converts(_name)(partial(weighted_layer, _name))


@converts("batch_norm")
def batch_norm(
    input: Value,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    supported(running_mean is not None and not training, "BatchNorm without running statistics")
    assert running_mean is not None and running_var is not None
    return input.then(
        ops.BatchNorm(
            to_array(running_mean),
            to_array(running_var),
            np.ones(1) if weight is None else to_array(weight),
            np.zeros(1) if bias is None else to_array(bias),
            eps,
        )
    )


@converts(
    "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"
)
def dropout(
    input: Value, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Value:
    supported(not (training and train) or p == 0, "dropout that stays on in eval mode")
    return input
