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
from qcompile.ir.ops.attention import Attention, MatMul
from qcompile.ir.ops.codes import Decode, Pack, Round, Threshold
from qcompile.ir.ops.conv import BitConv, Conv, Convolution
from qcompile.ir.ops.fixed_point import Rescale
from qcompile.ir.ops.functions import (
    Divide,
    DivideBy,
    Erf,
    Exp,
    Floor,
    Log,
    Maximum,
    Nearest,
    Select,
    Sqrt,
)
from qcompile.ir.ops.movement import Concat, Constant, Pad, Reshape, Take
from qcompile.ir.ops.nudging import Nudge
from qcompile.ir.ops.pooling import AdaptivePool, AvgPool, MaxPool, Pooling, Resize
from qcompile.ir.ops.rearrangement import Rearrange
from qcompile.ir.ops.reductions import Standardize, SumChannels, TopK
from qcompile.ir.ops.resampling import Resample

__all__ = [
    "AdaptivePool",
    "Add",
    "Affine",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "BitConv",
    "Clip",
    "Concat",
    "Constant",
    "Conv",
    "Convolution",
    "Decode",
    "Divide",
    "DivideBy",
    "Elementwise",
    "Erf",
    "Exp",
    "Floor",
    "Input",
    "Leaky",
    "Log",
    "MatMul",
    "MaxPool",
    "Maximum",
    "Multiply",
    "Nearest",
    "Nudge",
    "Pack",
    "Pad",
    "Pooling",
    "Rearrange",
    "Resample",
    "Rescale",
    "Reshape",
    "Resize",
    "Round",
    "Select",
    "Sigmoid",
    "Softmax",
    "Sqrt",
    "Standardize",
    "SumChannels",
    "Take",
    "Threshold",
    "TopK",
]
