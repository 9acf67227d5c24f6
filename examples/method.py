"""A new method: qcompile train --method examples/method.py:Shifts:most=2

Freezing, packing, kernels and export follow from the quantizer's integers and scale.
"""

import torch
from torch import Tensor

from qcompile.methods import QuantizingMethod
from qcompile.quantizers import Quantized, QuantizedLayer, WeightQuantizer, straight_through


class NearestLevel(WeightQuantizer):
    def __init__(self, levels: list[int]) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, weight: Tensor) -> Quantized:
        scale = weight.detach().abs().max() / self.levels[-1]
        steps, levels = weight / scale, weight.new_tensor(self.levels)
        nearest = levels[torch.bucketize(steps.detach(), (levels[1:] + levels[:-1]) / 2)]
        return Quantized(straight_through(steps, nearest), scale, self.levels)


class Shifts(QuantizingMethod):
    """Weights that are zero or a signed power of two, up to 2 ** `most`."""

    most: int = 2

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        powers = [2**exponent for exponent in range(self.most + 1)]
        return NearestLevel(sorted([0, *powers, *(-power for power in powers)]))
