"""The kernel that writes one of the caller's outputs, channels first."""

from qcompile.codegen.kernels.shuffles import power_of_two_within, transposed
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.tir import Builder, divide, interleave, tile_start
from qcompile.common.integers import ceil_div

MOST_INTERLEAVED = 4  # pixels of an output, up to which all are written together


def export(k: Builder, step: Step) -> None:
    """Transposes a tile of pixels and channels at a time."""
    assert step.port
    (height, width, channels), buffer = step.head.type.shape, step.reads[step.head]
    layout, pixels = buffer.layout, height * width
    source, output = k.memory(buffer, "float32"), k.memory(step.port, "float32")
    depth = power_of_two_within(min(channels, step.isa.lanes))
    if pixels <= MOST_INTERLEAVED:
        with k.tasks(1), k.loop(ceil_div(channels, depth)) as block:
            first = k.let(tile_start(block, depth, channels))
            places = (layout.offset(y, x) + first for y in range(height) for x in range(width))
            output.store(first * pixels, interleave([source.load(at, depth) for at in places]))
        return

    if channels < step.isa.lanes and 2 * depth <= layout.pitch and depth < channels:
        depth *= 2  # one tile that reads spare channels, in place of two that overlap
    if not any(layout.halo[1]):  # the rows follow one another, so a tile may span them
        height, width = 1, pixels
    length = power_of_two_within(min(width, step.isa.lanes))
    runs = ceil_div(width, length)
    with k.tasks(height * runs) as task, k.loop(ceil_div(channels, depth)) as block:
        y, run = divide(task, runs)
        x = k.let(tile_start(run, length, width))
        first = tile_start(block, depth, max(channels, depth))
        tile = [k.let(source.load(layout.offset(y, x + n) + first, depth)) for n in range(length)]
        for n, plane in enumerate(transposed(k, tile)[:channels]):
            output.store((first + n) * pixels + y * width + x, plane)
