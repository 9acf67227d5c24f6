"""Places every buffer in one arena, reusing space as soon as its last reader has run."""

from bisect import insort
from collections.abc import Sequence

from qcompile.codegen.layout import round_up
from qcompile.codegen.operands import Buffer
from qcompile.codegen.steps import Step

ALIGNMENT = 64


def plan_arena(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size."""
    last_use = {
        buffer: step for step in steps for buffer in (*step.buffers_written, *step.buffers_read)
    }
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int]] = []
    size = 0

    def extent(buffer: Buffer) -> tuple[int, int]:
        return offsets[buffer], offsets[buffer] + round_up(buffer.layout.nbytes, ALIGNMENT)

    for step in steps:
        for buffer in step.buffers_written:
            offsets[buffer] = _first_gap(live, buffer.layout.nbytes)
            insort(live, extent(buffer))
            size = max(size, live[-1][1])
        for buffer in dict.fromkeys((*step.buffers_written, *step.buffers_read)):
            if last_use[buffer] is step:
                live.remove(extent(buffer))
    return offsets, size


def _first_gap(live: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, stop in live:
        if start - offset >= size:
            break
        offset = stop
    return offset
