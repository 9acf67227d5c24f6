"""How a tensor lies in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from qcompile.common.integers import round_up
from qcompile.ir import Array, Bits, Code, Float, Int, TensorType
from qcompile.ir.ops.codes import unpack_bits
from qcompile.ir.types import WORD_BITS
from qcompile.ir.window import NO_PADDING, Padding


@dataclass(frozen=True)
class Encoding:
    """A value is stored as `dtype`, with `zero` added to it."""

    dtype: str
    zero: int = 0
    gapless: bool = False  # if true, pixels follow one another with no spare channels

    @classmethod
    def plain(cls, tensor: TensorType) -> "Encoding":
        element = tensor.element
        if isinstance(element, Int):
            return cls("int16" if max(-element.lo, element.hi) < 2**15 else "int32")
        return cls({Float: "float32", Code: "uint8", Bits: "uint32"}[type(element)])

    @classmethod
    def fitting(cls, dtype: str, lo: int, hi: int) -> "Encoding":
        """Integers from `lo` to `hi` as `dtype`, shifted if they do not fit as they are."""
        limits = np.iinfo(dtype)
        return cls(dtype, 0 if limits.min <= lo and hi <= limits.max else limits.min - min(lo, 0))


@dataclass(frozen=True)
class Layout:
    """Rows of pixels, with a halo round them that holds zeros for a convolution to read.

    A pixel has `pitch` elements, of which those past the last channel hold anything at all. A
    packed pixel has that many words for each plane, and its spare bits are zero.
    """

    height: int
    width: int
    pitch: int
    encoding: Encoding
    planes: int = 1
    halo: Padding = NO_PADDING
    ring: int = 0  # if not 0, each thread holds only its latest so many rows; a power of two

    @classmethod
    def of(cls, tensor: TensorType, encoding: Encoding, multiple: int, halo: Padding) -> "Layout":
        """A layout whose pixels have room for a whole `multiple` of channels."""
        height, width, channels = tensor.shape
        if isinstance(tensor.element, Bits):
            words = round_up(channels, max(multiple, WORD_BITS)) // WORD_BITS
            return cls(height, width, words, encoding, len(tensor.element.planes), halo)
        pitch = channels if encoding.gapless else round_up(channels, multiple)
        return cls(height, width, pitch, encoding, 1, halo)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Layout":
        return cls(**{**fields, "encoding": Encoding(**fields["encoding"])})

    @property
    def rows(self) -> int:
        return self.ring or self.height + sum(self.halo[0])

    @property
    def pixel_stride(self) -> int:
        return self.planes * self.pitch

    @property
    def row_stride(self) -> int:
        return (self.width + sum(self.halo[1])) * self.pixel_stride

    @property
    def itemsize(self) -> int:
        return np.dtype(self.encoding.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_stride * self.itemsize

    def offset(self, y: Any, x: Any) -> Any:
        """Where a pixel starts, in elements. Negative coordinates reach into the halo."""
        left = self.halo[1][0] * self.pixel_stride
        if self.ring:
            return (y & (self.ring - 1)) * self.row_stride + x * self.pixel_stride + left
        origin = self.halo[0][0] * self.row_stride + left
        return y * self.row_stride + x * self.pixel_stride + origin

    def decode(self, raw: Array, tensor: TensorType) -> Array:
        """Bytes [batch, nbytes] as [batch, height, width, channels]; bits as their levels."""
        stored = np.ascontiguousarray(raw).view(self.encoding.dtype)
        pixels = stored.reshape(len(raw), self.rows, -1, self.planes, self.pitch)
        inside = pixels[:, self.halo[0][0] :, self.halo[1][0] :][:, : self.height, : self.width]
        if isinstance(tensor.element, Bits):
            return unpack_bits(inside, tensor)
        return inside[..., 0, : tensor.channels].astype(tensor.dtype) - self.encoding.zero
