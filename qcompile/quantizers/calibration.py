"""Fitting activation quantizers to data without training."""

import copy
from typing import Any

import torch
from torch import nn

from qcompile.errors import QCompileError
from qcompile.frontend.torch.batches import Batch, input_batches
from qcompile.frontend.torch.freezer import eval_mode
from qcompile.frontend.torch.network import device_of, input_shapes
from qcompile.frontend.torch.precision import full_precision
from qcompile.quantizers.base import ActivationQuantizer


def activation_quantizers(net: nn.Module) -> list[ActivationQuantizer]:
    return [module for module in net.modules() if isinstance(module, ActivationQuantizer)]


def uncalibrated_layers(net: nn.Module) -> list[str]:
    """The paths of the layers whose input quantizer learns from data, and has seen none."""
    return [
        path.rpartition(".")[0]
        for path, module in net.named_modules()
        if isinstance(module, ActivationQuantizer) and module.needs_data and not module.seen
    ]


@torch.no_grad()
@full_precision()
def calibrate(net: nn.Module, batches: Any) -> None:
    """Show inputs to the activation quantizers. Weights and BatchNorm stay as they are.

    `batches` is a `DataLoader`, a `Dataset`, a list of batches or one array of samples, with or
    without labels. If it is refused, the quantizers are left as they were.
    """
    shapes, quantizers = input_shapes(net), nn.ModuleList(activation_quantizers(net))
    before = copy.deepcopy(quantizers.state_dict())
    try:
        _set_calibrating(net, True)
        with eval_mode(net):
            for batch in input_batches(batches, shapes):
                _show(net, batch)
    except BaseException:
        quantizers.load_state_dict(before)
        raise
    finally:
        _set_calibrating(net, False)


def _set_calibrating(net: nn.Module, calibrating: bool) -> None:
    for quantizer in activation_quantizers(net):
        quantizer.calibrating = calibrating


def _show(net: nn.Module, batch: Batch) -> None:
    try:
        net(*(x.to(device_of(net)) for x in batch))
    except (RuntimeError, ValueError, OverflowError) as error:
        shapes = " and ".join(str(tuple(x.shape)) for x in batch)
        raise QCompileError(f"calibration fails on a batch of shape {shapes}: {error}") from error
