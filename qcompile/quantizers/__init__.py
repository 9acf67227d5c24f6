"""Quantizers: modules that each own one tensor's latent parameters."""

from qcompile.quantizers.base import (
    Accumulator,
    ActivationQuantizer,
    Quantized,
    WeightQuantizer,
    integer_levels,
    sign,
    straight_through,
)
from qcompile.quantizers.calibration import calibrate
from qcompile.quantizers.layer import QuantizedLayer

__all__ = [
    "Accumulator",
    "ActivationQuantizer",
    "Quantized",
    "QuantizedLayer",
    "WeightQuantizer",
    "calibrate",
    "integer_levels",
    "sign",
    "straight_through",
]
