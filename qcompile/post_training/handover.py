"""Puts fitted layers into a model's state dict, so that `lsq` can train on from them."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from qcompile.common.plans import Plan
from qcompile.post_training.execution import as_tensor
from qcompile.post_training.layers import FittedLayer


def training_state(
    state: Mapping[str, Tensor], layers: Iterable[FittedLayer], plan: Plan
) -> dict[str, Tensor]:
    """The float model's `state`, with each fitted layer's weights and quantizers.

    A layer that the model calls several times has one set of quantizers: those of its first call.
    """
    result = dict(state)
    for fitted in reversed(list(layers)):
        name = fitted.layer.name
        weight_key = name if name in state else f"{name}.weight"  # attention has a bare parameter
        original = state.get(weight_key)
        if original is not None and original.numel() == fitted.steps.numel():
            tensors = _layer_state(fitted, original, torch.tensor(plan[name]))
            result[weight_key] = tensors.pop("weight")
            result |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
    return result


def _layer_state(fitted: FittedLayer, original: Tensor, widths: Tensor) -> dict[str, Tensor]:
    layer, grid = fitted.layer, fitted.grid
    # The graph's weights have taken in a BatchNorm's scale, which the model applies by itself.
    folded = as_tensor(layer.conv.values).permute(0, 3, 1, 2).flatten(1)
    factor = (folded * original.flatten(1)).sum(1) / original.flatten(1).square().sum(1)
    factor = torch.where(factor.abs() > 1e-12, factor, 1.0)
    step = fitted.scale / factor
    gain = grid.gain if grid else torch.ones(layer.node.input.type.channels)
    # Staying clear of the ties lets every weight round as it did, whatever float rounding does.
    steps = fitted.integers + 0.98 * (fitted.steps - fitted.integers).clamp(-0.5, 0.5)
    weight = (steps * step.view(-1, 1, 1, 1)).view(layer.weight.shape) * layer.by_input(gain)
    tensors = {
        "weight": weight.view(steps.shape).permute(0, 3, 1, 2).reshape(original.shape),
        "weight_quantizer.widths": widths,
        "weight_quantizer.step.first": step,
        "weight_quantizer.balance": 1 / gain,
        "weight_quantizer.shift": fitted.shift / factor,
    }
    if grid:
        tensors |= {
            "input_quantizer.widths": widths,
            "input_quantizer.step.first": torch.ones(()),
            "input_quantizer.seen": torch.tensor(1),
            "input_quantizer.lo": torch.tensor(grid.lo),
            "input_quantizer.gain": grid.gain,
            "input_quantizer.offset": grid.offset,
        }
    return tensors
