"""Fitting activation quantizers to data without training."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qcompile.frontend.torch.freezer import eval_mode
from qcompile.quantizers.base import ActivationQuantizer


def activation_quantizers(net: nn.Module) -> list[ActivationQuantizer]:
    return [module for module in net.modules() if isinstance(module, ActivationQuantizer)]


@torch.no_grad()
def calibrate(net: nn.Module, batches: Iterable[Tensor | tuple[Tensor, ...]]) -> None:
    """Show input batches to the activation quantizers. Weights and BatchNorm stay as they are."""
    quantizers = activation_quantizers(net)
    try:
        for quantizer in quantizers:
            quantizer.calibrating = True
        with eval_mode(net):
            for batch in batches:
                net(*batch) if isinstance(batch, tuple) else net(batch)
    finally:
        for quantizer in quantizers:
            quantizer.calibrating = False
