"""The geometry that convolutions and pools share."""

from dataclasses import dataclass

from qcompile.ir.types import LONGEST_SIDE, require

Padding = tuple[tuple[int, int], tuple[int, int]]
NO_PADDING: Padding = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field has an entry for rows, then one for columns."""

    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: Padding = NO_PADDING  # before and after
    dilation: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        require(min(*self.size, *self.stride, *self.dilation) > 0, f"{self} is empty")
        require(min(*self.padding[0], *self.padding[1]) >= 0, f"{self} has negative padding")
        reaches = (self.extent(0), self.extent(1), *self.padding[0], *self.padding[1])
        require(max(reaches) <= LONGEST_SIDE, f"{self} reaches beyond {LONGEST_SIDE:,} pixels")

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def extent(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def positions(self, axis: int, length: int) -> list[range]:
        """For each output along `axis`, the inputs under it. Padding falls outside [0, length)."""
        before, after = self.padding[axis]
        extent = self.extent(axis)
        starts = range(-before, length + after - extent + 1, self.stride[axis])
        require(starts, f"a window of {extent} does not fit an input of {length}")
        return [range(start, start + extent, self.dilation[axis]) for start in starts]

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        return len(self.positions(0, height)), len(self.positions(1, width))

    def __str__(self) -> str:
        text = "{}x{}".format(*self.size)
        if self.stride != (1, 1):
            text += " stride {}x{}".format(*self.stride)
        if self.padding != NO_PADDING:
            text += " pad {},{},{},{}".format(*self.padding[0], *self.padding[1])
        if self.dilation != (1, 1):
            text += " dilation {}x{}".format(*self.dilation)
        return text
