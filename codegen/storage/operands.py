"""The things that a kernel can be handed a pointer to."""

from dataclasses import dataclass
from typing import Literal

from qcompile.codegen.storage.layout import Layout
from qcompile.ir import Array, Node


@dataclass(eq=False)
class Buffer:
    """A node's value, in the arena."""

    node: Node
    layout: Layout
    has_unwritten_bits: bool = False  # spare bits that its writer does not reach


@dataclass(frozen=True, eq=False)
class Scratch:
    """Memory of which each thread has its own, and which no other kernel reads."""

    nbytes: int


@dataclass(frozen=True)
class Port:
    """One of the caller's tensors, in PyTorch's axis order."""

    side: Literal["inputs", "outputs"]
    index: int


@dataclass(frozen=True)
class Table:
    """Constants that the kernel reads where they are stored."""

    data: bytes


@dataclass(frozen=True)
class BadInputFlag:
    """An int32 that a kernel sets when it finds a NaN or an infinity in one of the inputs."""

    index: int


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's weights, in the order that its microkernel chose.

    The kernel reads `packed` where it is stored. If that has few distinct values, it is stored
    compressed and expanded at load, which makes no difference to the kernel.
    """

    packed: Array
    made_bytes: int | None = None
    """If not None, the kernel reads this many bytes that its `make_weights` wrote at load."""

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes if self.made_bytes is None else self.made_bytes


@dataclass(frozen=True)
class PackedWeights:
    """What `make_weights` reads: the `packed` array of these weights."""

    weights: Weights


Operand = Buffer | Scratch | Port | BadInputFlag | Table | Weights | PackedWeights
