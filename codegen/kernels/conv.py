"""The loops round a microkernel: one body serves every tile, since the input has a halo."""

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.tiling import CACHED_WEIGHTS, Tiling, candidates
from qcompile.codegen.microkernels import Microkernel
from qcompile.codegen.microkernels.base import Tile
from qcompile.codegen.steps import Step
from qcompile.codegen.tir import Builder, Expr, divide, minimum


def convolve(k: Builder, step: Step, tiling: Tiling | None) -> None:
    kernel, source = step.microkernel, step.operand
    assert kernel and source
    tiling = tiling or candidates(kernel)[0]
    height, width, _ = step.head.type.shape
    row_tiles, column_tiles, groups = tiling.counts(kernel)
    weights_fit = kernel.blocks * kernel.weights.block_bytes <= CACHED_WEIGHTS
    window, layout, per_load = kernel.conv.window, source.layout, kernel.elements_per_load
    row_stride, pixel_stride = (
        stride * elements // per_load
        for stride, elements in zip(
            window.stride, (layout.row_stride, layout.pixel_stride), strict=True
        )
    )
    origin = layout.offset(-window.padding[0][0], -window.padding[1][0]) // per_load

    with k.tasks(row_tiles * groups) as task:
        # The outer loop is over whichever of the two would be dearer to read again.
        row_tile, group = divide(task, groups) if weights_fit else divide(task, row_tiles)[::-1]
        top = k.let(_tile_start(row_tile, tiling.rows, height))
        first = k.let(_tile_start(group, tiling.blocks, kernel.blocks))
        rows = _window_rows(k, kernel, tiling, top)
        with k.loop(column_tiles) as column_tile:
            left = k.let(_tile_start(column_tile, tiling.columns, width))
            corner = k.let(top * row_stride + left * pixel_stride + origin)
            places = [(y, x) for y in range(tiling.rows) for x in range(tiling.columns)]
            upcoming = None
            if not weights_fit:
                upcoming = _upcoming(kernel, tiling, first, row_tile * column_tiles + column_tile)
            tile = Tile(
                k,
                source,
                pixels=[(top + y, left + x) for y, x in places],
                corners=[corner + (y * row_stride + x * pixel_stride) for y, x in places],
                blocks=[first + block for block in range(tiling.blocks)],
                rows=rows,
                upcoming=upcoming,
            )
            for (pixel, block), total in kernel.accumulate(tile).items():
                finish(k, step, *tile.pixels[pixel], tile.blocks[block], total)


def _tile_start(index: Expr, size: int, total: int) -> Expr:
    if size == total:
        return 0
    return minimum(index * size, total - size) if total % size else index * size


def _window_rows(k: Builder, kernel: Microkernel, tiling: Tiling, top: Expr) -> tuple[Expr, Expr]:
    """The window's rows that are not wholly padding, for a microkernel that can skip the rest."""
    window, height = kernel.conv.window, kernel.node.input.type.shape[0]
    if not kernel.skips_padded_rows or tiling.rows > 1:
        return 0, window.size[0]
    spans = window.positions(0, height)
    firsts = [sum(tap < 0 for tap in span) for span in spans]
    counts = [sum(0 <= tap < height for tap in span) for span in spans]
    return k.look_up(firsts, top), k.look_up(counts, top)


def _upcoming(
    kernel: Microkernel, tiling: Tiling, first: Expr, tile: Expr
) -> tuple[Expr, int] | None:
    """While one group of blocks is at work, each of its tiles fetches a share of the next group."""
    row_tiles, column_tiles, _ = tiling.counts(kernel)
    tiles, weights = row_tiles * column_tiles, kernel.weights
    steps = weights.taps * weights.steps
    stride = -(-tiling.blocks * weights.block_bytes // (tiles * steps))
    if stride > 64:  # too few tiles to hide the fetch behind
        return None
    return (first + tiling.blocks) * weights.block_bytes + tile * (steps * stride), stride
