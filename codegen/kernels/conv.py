"""The loops round a microkernel: one body serves every tile, since the input has a halo."""

from collections.abc import Callable

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.pixelwise import pool_row
from qcompile.codegen.kernels.rows import RowsMade, rows_inside, tile_start
from qcompile.codegen.kernels.tiling import Tiling
from qcompile.codegen.kernels.winograd import WinogradRows
from qcompile.codegen.microkernels import Microkernel
from qcompile.codegen.microkernels.base import CACHE_LINE, Tile
from qcompile.codegen.microkernels.winograd import WinogradDot
from qcompile.codegen.steps import Step
from qcompile.codegen.tir import Builder, Expr, divide
from qcompile.ir import ops


def convolve(k: Builder, step: Step, tiling: Tiling) -> None:
    kernel = step.microkernel
    assert kernel
    row_tiles, _, groups = tiling.counts(kernel)

    def direct_row(y: Expr) -> None:
        with k.loop(groups) as group:
            _row_of_tiles(k, step, tiling, y, group)

    is_winograd = isinstance(kernel, WinogradDot)
    make_row = (
        WinogradRows(k, step, kernel, tiling) if isinstance(kernel, WinogradDot) else direct_row
    )
    if step.follower:
        _pool_rows(k, step.follower, make_row)
    elif is_winograd:
        with k.tasks(row_tiles) as y:
            make_row(y)
    elif kernel.streams_weights:
        with k.tasks(groups * row_tiles, per_turn=row_tiles) as task:
            _row_of_tiles(k, step, tiling, *divide(task, row_tiles)[::-1])
    else:
        with k.tasks(row_tiles * groups) as task:
            _row_of_tiles(k, step, tiling, *divide(task, groups))


def _pool_rows(k: Builder, pool: Step, make_row: Callable[[Expr], None]) -> None:
    """Before each of the pool's rows, make those of its inputs that the last row did not need."""
    assert isinstance(pool.head.op, ops.Pooling)
    spans, made = pool.head.op.spans(0, pool.head.input.type.shape[0]), RowsMade(k)
    starts, stops = [span.start for span in spans], [span.stop for span in spans]
    with k.tasks(len(spans)) as y:
        with made.missing(k.look_up(starts, y), k.look_up(stops, y)) as row:
            make_row(row)
        pool_row(k, pool, y)


def _row_of_tiles(k: Builder, step: Step, tiling: Tiling, row_tile: Expr, group: Expr) -> None:
    kernel, source = step.microkernel, step.operand
    assert kernel and source
    height, width, _ = step.head.type.shape
    column_tiles = tiling.counts(kernel)[1]
    window, layout = kernel.conv.window, source.layout
    row_stride = window.stride[0] * layout.row_stride
    pixel_stride = window.stride[1] * layout.pixel_stride
    origin = layout.offset(-window.padding[0][0], -window.padding[1][0])

    top = k.let(tile_start(row_tile, tiling.rows, height))
    first = k.let(tile_start(group, tiling.blocks, kernel.blocks))
    skips_rows = kernel.skips_padded_rows and tiling.rows == 1
    rows = rows_inside(k, kernel, top) if skips_rows else (0, window.size[0])
    with k.loop(column_tiles) as column_tile:
        left = k.let(tile_start(column_tile, tiling.columns, width))
        corner = k.let(top * row_stride + left * pixel_stride + origin)
        places = [(y, x) for y in range(tiling.rows) for x in range(tiling.columns)]
        tile = Tile(
            k,
            source,
            pixels=[(top + y, left + x) for y, x in places],
            corners=[corner + (y * row_stride + x * pixel_stride) for y, x in places],
            blocks=[first + block for block in range(tiling.blocks)],
            rows=rows,
            skips_rows=skips_rows,
            upcoming=_upcoming(kernel, tiling, first, row_tile * column_tiles + column_tile),
        )
        for (pixel, block), total in kernel.accumulate(tile).items():
            finish(k, step, *tile.pixels[pixel], tile.blocks[block], total)


def _upcoming(
    kernel: Microkernel, tiling: Tiling, first: Expr, tile: Expr
) -> tuple[Expr, int] | None:
    """While one group of blocks is at work, each of its tiles fetches a share of the next group."""
    row_tiles, column_tiles, _ = tiling.counts(kernel)
    tiles, weights = row_tiles * column_tiles, kernel.weights
    steps = weights.taps * weights.steps
    stride = -(-tiling.blocks * weights.block_bytes // (tiles * steps))
    if not kernel.streams_weights or stride > CACHE_LINE:  # too few tiles to hide a fetch behind
        return None
    return (first + tiling.blocks) * weights.block_bytes + tile * (steps * stride), stride
