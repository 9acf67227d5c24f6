"""The things that a kernel can be handed a pointer to."""

from dataclasses import dataclass
from typing import Literal

from qcompile.codegen.layout import Layout
from qcompile.ir import Array, Codebook, Node

WeightForm = Literal["float32", "int32", "int16", "int8", "words", "nibbles"]
_BITS_PER_WEIGHT = {"float32": 32, "int32": 32, "int16": 16, "int8": 8, "words": 1, "nibbles": 2}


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


@dataclass(frozen=True, eq=False)
class Weights:
    """Stored at their real width, and unpacked at load into [block][tap][step][plane][lane][unit].

    A block is `width` outputs, one to a lane. A step is `unit` inputs.
    """

    stored: Array | Codebook
    table: Array | None  # what each index of a codebook unpacks to
    form: WeightForm
    width: int
    unit: int
    steps: int
    planes: int = 1
    groups: int = 1
    starts: Array | None = None  # with groups, the step at which each block's inputs begin
    listed: bool = False  # whether a list of each block's non-zero steps follows the weights
    mix: Array | None = None  # [columns once unpacked, stored columns]: how those are made

    @property
    def blocks(self) -> int:
        return -(-self.stored.shape[0] // self.width)

    @property
    def taps(self) -> int:
        return self.stored.shape[1] * (self.stored.shape[2] if self.mix is None else len(self.mix))

    @property
    def step_bytes(self) -> int:
        return self.planes * self.width * self.unit * _BITS_PER_WEIGHT[self.form] // 8

    @property
    def block_bytes(self) -> int:
        return self.taps * self.steps * self.step_bytes

    @property
    def unpacked_bytes(self) -> int:
        return self.blocks * (self.block_bytes + self.listed * 4 * (1 + self.taps * self.steps))


Operand = Buffer | Scratch | Port | Table | Weights
