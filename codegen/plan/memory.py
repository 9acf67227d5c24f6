"""Places every buffer in one arena, reusing space as soon as its last reader has run."""

from collections import defaultdict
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


def live_bytes(steps: Sequence[Step]) -> list[int]:
    """What the arena must hold during each step."""
    sizes = [0] * len(steps)
    for buffer, numbers in _lifetimes(steps).items():
        for number in numbers:
            sizes[number] += buffer.layout.nbytes
    return sizes


def plan_arena(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size."""
    lifetimes = _lifetimes(steps)
    places: dict[Buffer, Buffer] = {}  # the first buffer in the place of each that overwrites one
    for read, written in (pair for step in steps for pair in step.overwrites.items()):
        first = places[written] = places.get(read, read)
        lifetimes[first] = range(lifetimes[first].start, lifetimes.pop(written).stop)
    plans = [_place(lifetimes, list(lifetimes))]
    if steps[0].isa.for_size:
        plans.append(_place(lifetimes, sorted(lifetimes, key=lambda b: -b.layout.nbytes)))
    offsets, size = min(plans, key=lambda plan: plan[1])
    return offsets | {buffer: offsets[first] for buffer, first in places.items()}, size


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, range]:
    """The numbers of the steps from each buffer's writer to its last reader."""
    numbers, last_use = {step: n for n, step in enumerate(steps)}, _last_uses(steps)
    return {b: range(numbers[s], numbers[last_use[b]] + 1) for s in steps for b in s.writes}


def _place(lifetimes: dict[Buffer, range], order: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Give each buffer in turn the lowest place that is free for all its life."""
    taken: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
    offsets, end = {}, 0
    for buffer in order:
        offset, size = 0, round_up(buffer.layout.nbytes, ALIGNMENT)
        for start, stop in sorted({x for number in lifetimes[buffer] for x in taken[number]}):
            if start - offset >= size:
                break
            offset = max(offset, stop)
        offsets[buffer], end = offset, max(end, offset + size)
        for number in lifetimes[buffer]:
            taken[number].add((offset, offset + size))
    return offsets, end
