"""Places every buffer in one arena, reusing space as soon as its last reader has run."""

from bisect import insort
from collections.abc import Sequence
from itertools import product

from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import Buffer
from qcompile.common.integers import round_up

ALIGNMENT = 64


def _last_uses(steps: Sequence[Step]) -> dict[Buffer, Step]:
    return {buffer: step for step in steps for buffer in (*step.writes, *step.buffers_read)}


def write_in_place(steps: Sequence[Step]) -> None:
    """A layer writes over a shortcut that nothing reads later, which halves its use of cache."""
    last_use = _last_uses(steps)
    for step in steps:
        # Overlapping tiles would read what they had already overwritten.
        if not (step.choice and step.choice.visits_once):
            continue
        for read, written in product(step.reads.values(), step.writes):
            is_spent = last_use[read] is step and step.buffers_read.count(read) == 1
            if is_spent and read.layout == written.layout and read.node.type == written.node.type:
                step.overwrites = {read: written}


def plan_arena(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size."""
    last_use = _last_uses(steps)
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int]] = []
    size = 0

    def extent(buffer: Buffer) -> tuple[int, int]:
        return offsets[buffer], offsets[buffer] + round_up(buffer.layout.nbytes, ALIGNMENT)

    for step in steps:
        places = {written: offsets[read] for read, written in step.overwrites.items()}
        for buffer in step.writes:
            offsets[buffer] = places.get(buffer, _first_gap(live, buffer.layout.nbytes))
            insort(live, extent(buffer))
            size = max(size, extent(buffer)[1])
        for buffer in dict.fromkeys((*step.writes, *step.buffers_read)):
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
