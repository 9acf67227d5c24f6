"""Inner loops of a convolution, and the cost model that picks one."""

from math import inf

from qcompile.codegen.microkernels.base import Microkernel
from qcompile.codegen.microkernels.dots import (
    ByteDot,
    Depthwise,
    FloatDot,
    PairedByteDot,
    PairedShortDot,
    WideningDot,
)
from qcompile.codegen.microkernels.joined import JOINED
from qcompile.codegen.microkernels.popcounts import (
    BytePopcount,
    CarrySavePopcount,
    NibbleLookup,
    WordPopcount,
)
from qcompile.codegen.microkernels.sparse import SPARSE
from qcompile.codegen.microkernels.winograd import LongWinogradDot, WinogradDot
from qcompile.codegen.targets import Target
from qcompile.ir import Node

__all__ = ["MICROKERNELS", "Microkernel", "choose_microkernel", "estimate"]

MICROKERNELS: tuple[type[Microkernel], ...] = (
    *(FloatDot, WinogradDot, LongWinogradDot, Depthwise),
    *(ByteDot, PairedByteDot, PairedShortDot, WideningDot),
    *(WordPopcount, CarrySavePopcount, NibbleLookup, BytePopcount),
    *JOINED,
    *SPARSE,
)


def _candidates(node: Node, target: Target) -> list[Microkernel]:
    return [kernel for kind in MICROKERNELS if (kernel := kind(node, target)).applies()]


def choose_microkernel(node: Node, target: Target, exact_zeros: bool = True) -> Microkernel:
    usable = (k for k in _candidates(node, target) if k.keeps_zeros_exact or not exact_zeros)
    return min(usable, key=lambda kernel: kernel.cost())


def estimate(node: Node, target: Target) -> float:
    """Vector instructions for a convolution on its best microkernel; infinity if it has none."""
    return min((kernel.cost() for kernel in _candidates(node, target)), default=inf)
