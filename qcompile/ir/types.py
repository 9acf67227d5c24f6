"""Tensor types: one sample's channels-last shape, and what each element is."""

from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qcompile.errors import QCompileError
from qcompile.ir.planes import Planes, decompose

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, int, int]
"""Height, width, channels. A vector is 1x1xC and a sequence 1xLxC; the batch is left out."""

WORD_BITS = 32
MAX_LEVELS = 256
MOST_VALUES = 2**29
"""In one sample of a tensor, or in one layer's weights."""
LONGEST_SIDE = 2**20


class IRError(QCompileError):
    """A graph breaks a rule of the IR."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)


def index_bits(count: int) -> int:
    """The bits needed to tell `count` things apart."""
    return max(1, (count - 1).bit_length())


@dataclass(frozen=True)
class Float:
    def __str__(self) -> str:
        return "f32"


@dataclass(frozen=True)
class Int:
    """An integer in [lo, hi]. Constructing the type proves that it fits an accumulator."""

    lo: int
    hi: int

    def __post_init__(self) -> None:
        require(-(2**31) < self.lo <= self.hi < 2**31 - 1, f"{self} does not fit 32 bits")

    def __str__(self) -> str:
        return f"int({self.lo}..{self.hi})"


@dataclass(frozen=True)
class Code:
    """An index into sorted integer levels. The real scale lives in a later affine."""

    levels: tuple[int, ...]

    def __post_init__(self) -> None:
        require(2 <= len(self.levels) <= MAX_LEVELS, f"a code has 2 to {MAX_LEVELS} levels")
        require(list(self.levels) == sorted(self.levels), f"levels {self.levels} are not sorted")

    def __str__(self) -> str:
        return f"code({_show_levels(self.levels)})"


@dataclass(frozen=True)
class Bits:
    """Codes as bit planes, 32 channels to a word. Bits past the last channel are zero."""

    levels: tuple[int, ...]

    @property
    def planes(self) -> Planes:
        return decompose(np.array([self.levels]))

    def __str__(self) -> str:
        return f"bits({_show_levels(self.levels)})"


Element: TypeAlias = Float | Int | Code | Bits
F32 = Float()
_DTYPES: dict[type, type[np.generic]] = {
    Float: np.float32,
    Int: np.int32,
    Code: np.uint8,
    Bits: np.uint32,
}


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    element: Element = F32

    def __post_init__(self) -> None:
        require(len(self.shape) == 3 and min(self.shape) > 0, f"{self.shape} is not a valid shape")
        require(
            max(self.shape[:2]) <= LONGEST_SIDE and prod(self.shape) <= MOST_VALUES,
            f"{self.shape} is too large: the limits are {LONGEST_SIDE:,} a side "
            f"and {MOST_VALUES:,} values",
        )

    @property
    def channels(self) -> int:
        return self.shape[2]

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def levels(self) -> tuple[int, ...]:
        assert isinstance(self.element, Code | Bits)
        return self.element.levels

    @property
    def dtype(self) -> type[np.generic]:
        """How the interpreter holds it."""
        return _DTYPES[type(self.element)]

    def expect(self, *kinds: type[Element]) -> None:
        names = " or ".join(kind.__name__.lower() for kind in kinds)
        require(isinstance(self.element, kinds), f"expected a {names} tensor, got {self}")

    def __str__(self) -> str:
        return f"{self.element}[{'x'.join(map(str, self.shape))}]"


def channels_last_shape(shape: tuple[int, ...]) -> Shape:
    """The IR's shape for one sample of a tensor in PyTorch's axis order."""
    return prod(shape[1:-1]), (shape[-1] if len(shape) > 1 else 1), (shape[0] if shape else 1)


def to_channels_last(batch: Array) -> Array:
    height, width, channels = channels_last_shape(batch.shape[1:])
    return batch.reshape(len(batch), channels, height, width).transpose(0, 2, 3, 1)


def to_channels_first(batch: Array, shape: tuple[int, ...]) -> Array:
    return batch.transpose(0, 3, 1, 2).reshape(len(batch), *shape)


def _show_levels(levels: tuple[int, ...]) -> str:
    if len(levels) <= 4:
        return ",".join(map(str, levels))
    return f"{levels[0]},{levels[1]},...,{levels[-1]}"
