"""The layer that stands in for a quantized Conv1d, Conv2d or Linear."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qcompile.frontend.torch.geometry import Geometry
from qcompile.frontend.torch.value import Value, to_array
from qcompile.ir import Codebook, Node, ops
from qcompile.quantizers.base import (
    Accumulator,
    ActivationQuantizer,
    Quantized,
    WeightQuantizer,
    per_channel,
    per_filter,
    to_levels,
)


class QuantizedLayer(nn.Module):
    """Keeps the layer's `weight` and `bias` under their names, with a slot for each quantizer."""

    weight_quantizer: WeightQuantizer | None
    bias_quantizer: WeightQuantizer | None
    input_quantizer: ActivationQuantizer | None

    accumulator: Accumulator | None

    def __init__(self, layer: Any, path: str = "") -> None:
        super().__init__()
        self.path = path  # where it was made; a pass's copies of it keep this
        self.geometry = Geometry.of(layer)
        self.weight: Tensor = layer.weight
        self.bias: Tensor | None = layer.bias
        self.weight_quantizer = self.bias_quantizer = self.input_quantizer = self.accumulator = None

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1] * self.geometry.groups

    @property
    def is_depthwise(self) -> bool:
        return self.geometry.groups > 1 and self.weight.shape[1] == 1

    def forward(self, x: Tensor) -> Tensor:
        weight = self._weight()
        activation = self.input_quantizer(x) if self.input_quantizer else Quantized(x, 1.0, ())
        scale, bias = self._scale(weight, activation), self._bias()
        if self.training and not self.accumulator:
            return self.geometry.apply(activation.values, weight.values * scale, bias)
        # Scaling after the sum keeps the sum exact, as it is in the compiled module.
        sums = self.geometry.apply(activation.values, weight.values)
        sums = self.accumulator(sums) if self.accumulator else sums
        scaled = sums * per_channel(scale, sums).to(sums.dtype)
        return scaled if bias is None else scaled + per_channel(bias, sums)

    def freeze(self, x: Value) -> Value | Node:
        return self._nodes(x) if self.geometry.dimensions else x.with_channels_at(1, self._nodes)

    def _nodes(self, x: Value) -> Node:
        node, weight = self.geometry.operand(x), self._weight()
        activation = Quantized(torch.empty(0), 1.0, ())
        if self.input_quantizer:
            activation = self.input_quantizer.probe(np.zeros((1, self.in_channels)))
            node = ops.Decode()(self.input_quantizer.freeze(node))
            node = node if self.weight_quantizer else ops.Affine()(node)
        filters = self.geometry.filters(to_array(weight.values))
        stored = (
            Codebook.of(filters, to_levels(weight.levels)) if self.weight_quantizer else filters
        )
        bias = self._bias()
        scale, shift = (
            to_array(self._scale(weight, activation)),
            0 if bias is None else to_array(bias),
        )
        sums = self.geometry.op(stored)(node)
        return ops.Affine(scale, shift)(
            self.accumulator.freeze(sums, self.path) if self.accumulator else sums
        )

    def _weight(self) -> Quantized:
        if self.weight_quantizer is None:
            return Quantized(self.weight, 1.0, ())
        with torch.autocast(self.weight.device.type, enabled=False):
            return self.weight_quantizer(self.weight)

    def _bias(self) -> Tensor | None:
        bias = self.bias
        if bias is not None and self.bias_quantizer:
            values, scale, _ = self.bias_quantizer(bias)
            bias = values * scale
        shift = self.weight_quantizer.output_shift() if self.weight_quantizer else None
        return bias if shift is None else shift if bias is None else bias + shift

    def _scale(self, weight: Quantized, activation: Quantized) -> Tensor:
        scale = activation.scale
        if isinstance(scale, Tensor) and scale.numel() > 1:  # each filter reads just one channel
            scale = per_filter(scale.repeat_interleave(len(self.weight) // len(scale)), self.weight)
        return self.weight.new_ones(1) * weight.scale * scale

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {len(self.weight)}, {self.geometry.window}"
