"""A schedule: qcompile build --schedule examples/schedule.py:in_strips --dump-kernels kernels"""

from qcompile.codegen.schedules import Layer, Schedule, default_schedule

ROWS_PER_STRIP = 4


def in_strips(schedule: Schedule, layer: Layer) -> None:
    """Each group of channels goes over a strip of rows, and threads share the strips."""
    if layer.streams_weights:
        default_schedule(schedule, layer)
        return
    rows, columns, channels = schedule.get_loops(schedule.get_sblock("tile"))
    strips, rows = schedule.split(rows, [None, ROWS_PER_STRIP])
    schedule.reorder(strips, channels, rows, columns)
    schedule.parallel(strips)
