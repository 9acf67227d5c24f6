"""Layers with weights or statistics, and those that do nothing in eval mode."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from qcompile.frontend.torch.geometry import Geometry
from qcompile.frontend.torch.hoisting import ModeFollower, layer_arguments, layer_from_call
from qcompile.frontend.torch.network import WEIGHTED
from qcompile.frontend.torch.value import Value, converts, supported, to_array
from qcompile.ir import Node, ops


@converts(*WEIGHTED)
def float_layer(layer: Any, input: Value) -> Node:
    geometry = Geometry.of(layer)
    conv = geometry.op(geometry.filters(to_array(layer.weight)))(geometry.operand(input))
    return conv if layer.bias is None else ops.Affine(shift=to_array(layer.bias))(conv)


def functional_layer(name: str, *args: Any, **kwargs: Any) -> Node:
    arguments = layer_arguments(args, kwargs)
    x = arguments.pop("input")
    fixed = not any(isinstance(value, Value) for value in arguments.values())
    supported(fixed, "a layer whose weights depend on the input")
    return float_layer(layer_from_call(name, arguments), x)


for _name in ("conv1d", "conv2d", "linear"):
    converts(_name)(partial(functional_layer, _name))


@converts(_BatchNorm)
def batch_norm_module(norm: _BatchNorm, input: Value) -> Value:
    statistics = norm.running_mean, norm.running_var
    return batch_norm(input, *statistics, norm.weight, norm.bias, eps=norm.eps)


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


@converts(_DropoutNd)
def dropout_module(module: nn.Module, input: Value) -> Value:
    return input


@converts(ModeFollower)
def mode_follower(module: ModeFollower, input: Value) -> Value:
    supported("dropout" in module.function.__name__, module.function.__name__)
    return input


@converts("dropout", "dropout1d", "dropout2d")
def dropout(input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    supported(not training or p == 0, "dropout that stays on in eval mode")
    return input
