"""Activations."""

from functools import partial
from math import inf
from typing import Any

import numpy as np
from torch import Tensor

from qcompile.frontend.decompositions import functions
from qcompile.frontend.torch.converters.arithmetic import maximum, minimum, multiply, subtract
from qcompile.frontend.torch.converters.broadcasting import Operand, mapped
from qcompile.frontend.torch.converters.steps import compare, where
from qcompile.frontend.torch.rearranging import narrowed
from qcompile.frontend.torch.value import Value, converts, supported, to_array
from qcompile.ir import ops


@converts("relu")
def relu(input: Value, inplace: bool = False) -> Value:
    return clamp(input, 0.0)


@converts("relu6")
def relu6(input: Value, inplace: bool = False) -> Value:
    return clamp(input, 0.0, 6.0)


@converts("hardtanh")
def hardtanh(input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Value:
    return clamp(input, min_val, max_val)


@converts("clamp", "clip", "clamp_min")
def clamp(input: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    lo: Any = -inf if min is None else min
    hi: Any = inf if max is None else max
    if all(not isinstance(x, Value) and np.prod(np.shape(x)) == 1 for x in (lo, hi)):
        return input.then(ops.Clip(float(lo), float(hi)))
    raised = input if min is None else maximum(input, min)
    return raised if max is None else minimum(raised, max)


@converts("clamp_max")
def clamp_max(input: Value, max: Operand) -> Value:
    return clamp(input, None, max)


@converts("leaky_relu")
def leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return input.then(ops.Leaky(np.array(negative_slope)))


@converts("rrelu")
def rrelu(
    input: Value,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Value:
    supported(not training, "a random slope in eval mode")
    return leaky_relu(input, (lower + upper) / 2)


@converts("prelu")
def prelu(input: Value, weight: Tensor) -> Value:
    return input.then(ops.Leaky(to_array(weight)))


@converts("threshold")
def threshold(input: Value, threshold: float, value: float, inplace: bool = False) -> Value:
    if threshold == value:
        return clamp(input, value)
    return where(compare(1, False, input, threshold), input, value)


@converts("sigmoid")
def sigmoid(input: Value) -> Value:
    return input.then(ops.Sigmoid())


@converts("log_sigmoid")
def log_sigmoid(input: Value) -> Value:
    return softplus(input, beta=-1)


@converts("tanh")
def tanh(input: Value) -> Value:
    return mapped(input, functions.tanh)


@converts("tanhshrink")
def tanhshrink(input: Value) -> Value:
    return subtract(input, tanh(input))


@converts("silu")
def silu(input: Value, inplace: bool = False) -> Value:
    return multiply(input, sigmoid(input))


@converts("glu")
def glu(input: Value, dim: int = -1) -> Value:
    half = input.shape[dim % input.rank - 1] // 2
    return multiply(narrowed(input, dim, 0, half), sigmoid(narrowed(input, dim, half, half)))


@converts("hardsigmoid")
def hardsigmoid(input: Value, inplace: bool = False) -> Value:
    return input.then(ops.Affine(1 / 6, 0.5), ops.Clip(0.0, 1.0))


@converts("hardswish")
def hardswish(input: Value, inplace: bool = False) -> Value:
    return multiply(input, hardsigmoid(input))


@converts("gelu")
def gelu(input: Value, approximate: str = "none") -> Value:
    return mapped(input, partial(functions.gelu, approximate=approximate == "tanh"))


@converts("elu")
def elu(input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    return mapped(input, partial(functions.elu, alpha=alpha))


@converts("celu")
def celu(input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    return mapped(input, partial(functions.celu, alpha=alpha))


@converts("selu")
def selu(input: Value, inplace: bool = False) -> Value:
    return mapped(input, functions.selu)


@converts("mish")
def mish(input: Value, inplace: bool = False) -> Value:
    return mapped(input, functions.mish)


@converts("softplus")
def softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    smooth = mapped(input, partial(functions.softplus, beta=beta))
    if threshold >= 20:  # from there on the two sides are one float
        return smooth
    return where(compare(1, False, multiply(input, beta), threshold), input, smooth)


@converts("softsign")
def softsign(input: Value) -> Value:
    return mapped(input, functions.softsign)
