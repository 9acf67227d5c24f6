"""Chains steps, so that a large tensor passes between them a few rows at a time.

That keeps it within the cache, or lowers the peak of memory.
The first step then runs inside the second, which asks for each band of rows just before it reads
it. The tensor shrinks to a ring of rows, of which each thread has its own.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from math import inf

import numpy as np

from qcompile.codegen.plan.memory import live_bytes
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.schedules.standard import streams_weights
from qcompile.codegen.storage.operands import Buffer
from qcompile.ir import F32, Array, ops

LEAST_POOLED_BYTES = 128 << 10  # less would stay in cache anyway
LONGEST_CHAIN = 3  # where threads meet, every link makes some rows twice
LONGEST_SMALL_CHAIN = 6  # where memory counts for more


def chain_steps(steps: list[Step], makes_rows: Callable[[Step], bool]) -> list[Step]:
    """The steps that are left once producers have moved into their readers."""
    readers = Counter(buffer for step in steps for buffer in step.buffers_read)
    writers = {buffer: step for step in steps for buffer in step.writes}
    producers = {}
    for step in steps:
        if (buffer := _row_input(step)) and readers[buffer] == 1:
            producer = writers[buffer]
            if producer.writes == [buffer] and makes_rows(producer):
                producers[step] = producer
    if steps[0].isa.for_size:
        _chain_for_memory(steps, producers)
    else:
        for step, producer in producers.items():
            if _saves_time(producer, step):
                _link(step, producer)
    return _unchained(steps)


def _link(step: Step, producer: Step) -> None:
    step.producer = producer
    size_ring(step)


def _unlink(step: Step) -> None:
    assert step.producer
    (buffer,), step.producer = step.producer.writes, None
    buffer.layout = replace(buffer.layout, ring=0)


def _unchained(steps: list[Step]) -> list[Step]:
    moved = {step.producer for step in steps}
    return [step for step in steps if step not in moved]


def _chain_for_memory(steps: list[Step], producers: dict[Step, Step]) -> None:
    """Keep chaining the step that needs the most memory, and end at the least that was reached."""
    candidates = {b: a for a, b in pairwise(steps) if producers.get(b) is a}

    def memory_with(step: Step) -> float:
        _link(step, candidates[step])
        chain = next(last.chain for last in _unchained(steps) if step in last.chain)
        is_sound = len(chain) <= LONGEST_SMALL_CHAIN and _can_run_in_rows(chain)
        memory = _memory(_unchained(steps)) if is_sound else inf
        _unlink(step)
        return memory

    linked, memories = [], [_memory(steps)]
    while True:
        left = _unchained(steps)
        fullest = left[int(np.argmax(live_bytes(left)))]
        beside = (s for s, a in candidates.items() if s is fullest.chain[0] or a is fullest)
        options = {step: memory for step in beside if (memory := memory_with(step)) < inf}
        if not options:
            break
        linked.append(best := min(options, key=options.__getitem__))
        memories.append(int(options[best]))
        _link(best, candidates[best])
    for step in linked[int(np.argmin(memories)) :]:
        _unlink(step)


def _memory(steps: list[Step]) -> int:
    rings = (sum(link.writes[0].layout.nbytes for link in step.chain[:-1]) for step in steps)
    return max(live_bytes(steps)) + max(rings)


def size_ring(step: Step) -> None:
    """Make the ring large enough that no row is made twice, in the order of the step's bands."""
    assert step.producer
    (buffer,) = step.producer.writes
    buffer.layout = replace(buffer.layout, ring=_ring_rows(step.producer, step))


def rows_held(starts: Array, stops: Array) -> int:
    """The least power of two of rows that a ring needs, to serve these ranges in turn."""
    return 1 << int((np.maximum.accumulate(stops) - starts).max() - 1).bit_length()


def _ring_rows(producer: Step, step: Step) -> int:
    bands = step.band_order
    rows = rows_held(step.input_rows()[0][bands], step.rows_made(producer)[bands])
    return max(rows, 1 << (producer.band_height - 1).bit_length())


def _row_input(step: Step) -> Buffer | None:
    """The buffer that the step works steadily down, if it can take that as a ring."""
    if step.choice:
        return step.operand if step.choice.kernel.reads_rings else None
    if step.source or not isinstance(step.head.op, ops.MaxPool | ops.AvgPool | ops.Nudge):
        return None
    read_again = any(step.head.input in node.inputs for node in step.epilogue)
    return None if read_again else step.reads[step.head.input]


def _can_run_in_rows(chain: list[Step]) -> bool:
    return not any(
        streams_weights(link.choice) or (link.producer and _may_hide_a_tie(link.producer))
        for link in chain
        if link.choice
    )


def _saves_time(producer: Step, step: Step) -> bool:
    chain, cache = [*producer.chain, step], step.isa.core.second_cache_bytes
    layout = producer.writes[0].layout
    if len(chain) > LONGEST_CHAIN or producer.port or not _can_run_in_rows(chain):
        return False
    if 2 * _ring_rows(producer, step) > layout.height:
        return False
    if isinstance(step.head.op, ops.Nudge):
        return True  # it reads each row once, so no row is ever made twice
    if not step.choice:
        return layout.nbytes >= LEAST_POOLED_BYTES
    fits = sum(link.choice.weight_bytes for link in chain if link.choice) <= cache // 2
    return fits and layout.nbytes >= cache // 2 and not _may_hide_a_tie(producer)


def _may_hide_a_tie(producer: Step) -> bool:
    """`verify` cannot see into a ring. It can allow for a float that rounds to either side of a
    threshold, but not for what a convolution then makes of it."""
    nodes = [node for link in producer.chain for node in link.nodes]
    return any(node.type.element == F32 and not node.op.is_exact for node in nodes)
