"""What a build's C API knows about its model, beyond the arithmetic."""

from dataclasses import dataclass
from typing import Literal

from qcompile.ir import Array


@dataclass(frozen=True)
class PyramidLevel:
    """One of a detector's output resolutions."""

    stride: int
    anchor_sizes: Array  # [anchors, 2]: each anchor's width and height


@dataclass(frozen=True, eq=False)
class Interface:
    pixel_values: Array | None = None
    """[channels, 256]: the input that each byte of an image stands for. Without it, the build
    refuses raw pixels."""
    classes: tuple[str, ...] = ()
    fit: Literal["crop", "stretch", "letterbox"] = "crop"
    """How a photo of another size is brought to the input's."""
    centre: float = 1.0  # the share of the largest middle that a crop keeps
    pyramid: tuple[PyramidLevel, ...] = ()
