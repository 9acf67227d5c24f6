"""The inner loops of convolutions. A file here that defines a `Microkernel` registers it."""

from qcompile.codegen.microkernels.base import (
    MICROKERNELS,
    InputFormat,
    InputStage,
    Microkernel,
    Result,
    Tile,
)
from qcompile.codegen.microkernels.choice import Choice, estimate
from qcompile.codegen.microkernels.cost import InnerLoop, TileShape
from qcompile.codegen.storage.operands import Weights
from qcompile.common.plugins import import_modules_of

__all__ = [
    "MICROKERNELS",
    "Choice",
    "InnerLoop",
    "InputFormat",
    "InputStage",
    "Microkernel",
    "Result",
    "Tile",
    "TileShape",
    "Weights",
    "estimate",
]

import_modules_of(__name__)
