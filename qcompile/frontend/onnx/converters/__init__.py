"""A converter for each ONNX op. Importing a module registers its ops."""

from qcompile.frontend.onnx.converters import (
    elementwise,
    layers,
    logic,
    movement,
    pooling,
    products,
    qdq,
    qonnx,
    reductions,
    resizing,
)
from qcompile.frontend.onnx.converters.movement import check_growth

__all__ = [
    "KEEP_WEIGHTS_QUANTIZED",
    "check_growth",
    "elementwise",
    "layers",
    "pooling",
    "products",
    "qdq",
    "reductions",
    "resizing",
    "rounds",
]

KEEP_WEIGHTS_QUANTIZED = {"DequantizeLinear", "Identity"}
"""Standard ops whose converters take constants too, since evaluating them would lose the levels."""

_ROUNDING = {*logic.COMPARISONS, *qonnx.OPS, "QuantizeLinear", "Round", "Floor", "Ceil", "Cast"}
_KEEPING_TIES = {*movement.REARRANGEMENTS, "Add", "Sub", "Clip", "Relu", "Min", "Max", "Identity"}


def rounds(kind: str, result_is_rounded: bool) -> bool:
    """True if the last bit of this op's input can decide which level a value falls on."""
    return kind in _ROUNDING or (result_is_rounded and kind in _KEEPING_TIES)
