"""Which rows and columns a convolution's loops visit."""

from collections.abc import Iterator
from contextlib import contextmanager

from qcompile.codegen.microkernels import Microkernel
from qcompile.codegen.tir import Builder, Expr, maximum, minimum, splat


def tile_start(index: Expr, size: int, total: int) -> Expr:
    """The last tile overlaps its neighbour, and so never runs past the end."""
    if size == total:
        return 0
    return minimum(index * size, total - size) if total % size else index * size


def rows_inside(k: Builder, kernel: Microkernel, y: Expr) -> tuple[Expr, Expr]:
    """The first of the window's rows that are not padding, and their number."""
    height = kernel.node.input.type.shape[0]
    spans = kernel.conv.window.positions(0, height)
    firsts = [sum(tap < 0 for tap in span) for span in spans]
    counts = [sum(0 <= tap < height for tap in span) for span in spans]
    return k.look_up(firsts, y), k.look_up(counts, y)


class RowsMade:
    """Remembers how far down a ring of rows has been filled. Make it before the loop over tasks."""

    def __init__(self, k: Builder) -> None:
        self._k, self._stop = k, k.variable(splat(0, 1, "int32"))

    @contextmanager
    def missing(self, start: Expr, stop: Expr) -> Iterator[Expr]:
        first = self._k.let(maximum(self._stop.value, start))
        with self._k.loop(stop - first, first) as row:
            yield row
        self._stop.value = maximum(self._stop.value, stop)
