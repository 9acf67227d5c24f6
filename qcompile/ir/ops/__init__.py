"""Every op, each with its type rule and its NumPy meaning."""

from qcompile.ir.graph import Input
from qcompile.ir.ops.arithmetic import (
    Add,
    Affine,
    BatchNorm,
    Clip,
    Elementwise,
    Leaky,
    Multiply,
    Sigmoid,
    Softmax,
)
from qcompile.ir.ops.codes import Decode, Pack, Round, Threshold
from qcompile.ir.ops.conv import BitConv, Conv, Convolution
from qcompile.ir.ops.movement import Concat, Constant, Pad, Reshape, Take
from qcompile.ir.ops.pooling import AdaptivePool, AvgPool, MaxPool, Pooling, Resize

__all__ = [
    "AdaptivePool",
    "Add",
    "Affine",
    "AvgPool",
    "BatchNorm",
    "BitConv",
    "Clip",
    "Concat",
    "Constant",
    "Conv",
    "Convolution",
    "Decode",
    "Elementwise",
    "Input",
    "Leaky",
    "MaxPool",
    "Multiply",
    "Pack",
    "Pad",
    "Pooling",
    "Reshape",
    "Resize",
    "Round",
    "Sigmoid",
    "Softmax",
    "Take",
    "Threshold",
]
