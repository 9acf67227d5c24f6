"""Normalisation."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from qcompile.frontend.decompositions import reductions
from qcompile.frontend.torch.converters.arithmetic import add, multiply
from qcompile.frontend.torch.converters.reductions import AlongAxes, along
from qcompile.frontend.torch.value import Value, converts, supported, to_array
from qcompile.ir import ops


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


@converts("instance_norm")
def instance_norm(
    input: Value,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    return group_norm(input, input.shape[0], weight, bias, eps)


@converts("group_norm")
def group_norm(
    input: Value,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Value:
    result = Value(reductions.group_norm(input.node, num_groups, eps), input.shape)
    by_channel = (-1, *[1] * (input.rank - 2))
    return _scaled(result, *(x if x is None else x.view(by_channel) for x in (weight, bias)))


@converts("layer_norm")
def layer_norm(
    input: Value,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Value:
    norm = partial(reductions.standardize, epsilon=eps)
    return _scaled(_along_last(input, len(normalized_shape), norm), weight, bias)


@converts("rms_norm")
def rms_norm(
    input: Value,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Value:
    epsilon = float(np.finfo(np.float32).eps) if eps is None else eps
    norm = partial(reductions.rms_norm, epsilon=epsilon)
    return _scaled(_along_last(input, len(normalized_shape), norm), weight, None)


@converts("local_response_norm")
def local_response_norm(
    input: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Value:
    reach = size // 2, (size - 1) // 2
    return Value(reductions.local_response_norm(input.node, reach, alpha, beta, k), input.shape)


def _along_last(x: Value, count: int, norm: AlongAxes) -> Value:
    if count > 1:
        return along(x, range(-count, 0), norm)
    return x.with_channels_at(-1, lambda pixels: norm(pixels.node, [reductions.CHANNELS]))


def _scaled(x: Value, weight: Tensor | None, bias: Tensor | None) -> Value:
    x = x if weight is None else multiply(x, weight)
    return x if bias is None else add(x, bias)
