"""The loops round a microkernel: one body serves every tile, since the input has a halo."""

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.pixelwise import pool_row
from qcompile.codegen.kernels.tiling import Tiling, candidates
from qcompile.codegen.microkernels import Microkernel
from qcompile.codegen.microkernels.base import CACHE_LINE, Tile
from qcompile.codegen.steps import Step
from qcompile.codegen.tir import Builder, Expr, divide, minimum, select
from qcompile.ir import ops


def convolve(k: Builder, step: Step, tiling: Tiling | None) -> None:
    kernel, tiling = step.microkernel, tiling or candidates(step)[0]
    assert kernel
    row_tiles, _, groups = tiling.counts(kernel)
    if step.follower:
        _convolve_and_pool(k, step, step.follower, tiling, groups)
    elif kernel.streams_weights:
        with k.tasks(groups * row_tiles, per_turn=row_tiles) as task:
            _row_of_tiles(k, step, tiling, *divide(task, row_tiles)[::-1])
    else:
        with k.tasks(row_tiles * groups) as task:
            _row_of_tiles(k, step, tiling, *divide(task, groups))


def _convolve_and_pool(k: Builder, step: Step, pool: Step, tiling: Tiling, groups: int) -> None:
    """Before each of the pool's rows, make those of its inputs that the last row did not need."""
    assert isinstance(pool.head.op, ops.Pooling)
    spans = pool.head.op.spans(0, step.head.type.shape[0])
    starts, stops = [span.start for span in spans], [span.stop for span in spans]
    fresh = list(map(max, starts, [0, *stops]))
    with k.tasks(len(spans)) as y:
        first = k.let(select(y > k.first_task, k.look_up(fresh, y), k.look_up(starts, y)))
        with k.loop(k.look_up(stops, y) - first, first) as row, k.loop(groups) as group:
            _row_of_tiles(k, step, tiling, row, group)
        pool_row(k, pool, y)


def _row_of_tiles(k: Builder, step: Step, tiling: Tiling, row_tile: Expr, group: Expr) -> None:
    kernel, source = step.microkernel, step.operand
    assert kernel and source
    height, width, _ = step.head.type.shape
    column_tiles = tiling.counts(kernel)[1]
    window, layout, per_load = kernel.conv.window, source.layout, kernel.elements_per_load
    row_stride, pixel_stride = (
        stride * elements // per_load
        for stride, elements in zip(
            window.stride, (layout.row_stride, layout.pixel_stride), strict=True
        )
    )
    origin = layout.offset(-window.padding[0][0], -window.padding[1][0]) // per_load

    top = k.let(_tile_start(row_tile, tiling.rows, height))
    first = k.let(_tile_start(group, tiling.blocks, kernel.blocks))
    skips_rows = kernel.skips_padded_rows and tiling.rows == 1
    rows = _rows_inside(k, kernel, top) if skips_rows else (0, window.size[0])
    with k.loop(column_tiles) as column_tile:
        left = k.let(_tile_start(column_tile, tiling.columns, width))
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


def _tile_start(index: Expr, size: int, total: int) -> Expr:
    if size == total:
        return 0
    return minimum(index * size, total - size) if total % size else index * size


def _rows_inside(k: Builder, kernel: Microkernel, y: Expr) -> tuple[Expr, Expr]:
    """The first of the window's rows that are not padding, and their number."""
    height = kernel.node.input.type.shape[0]
    spans = kernel.conv.window.positions(0, height)
    firsts = [sum(tap < 0 for tap in span) for span in spans]
    counts = [sum(0 <= tap < height for tap in span) for span in spans]
    return k.look_up(firsts, y), k.look_up(counts, y)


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
