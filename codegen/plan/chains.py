"""Chains steps, so that a large tensor passes between them a few rows at a time, within the cache.

The first step then runs inside the second, which asks for each band of rows just before it reads
it. The tensor shrinks to a ring of rows, of which each thread has its own.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qcompile.codegen.plan.steps import Step
from qcompile.codegen.schedules.standard import streams_weights
from qcompile.codegen.storage.operands import Buffer
from qcompile.ir import F32, Array, ops

LEAST_POOLED_BYTES = 128 << 10  # less would stay in cache anyway
LONGEST_CHAIN = 3  # where threads meet, every link makes some rows twice


def chain_steps(steps: list[Step], makes_rows: Callable[[Step], bool]) -> list[Step]:
    """The steps that are left once producers have moved into their readers."""
    readers = Counter(buffer for step in steps for buffer in step.buffers_read)
    writers = {buffer: step for step in steps for buffer in step.writes}
    for step in steps:
        if not (buffer := _row_input(step)):
            continue
        producer = writers[buffer]
        is_private = producer.writes == [buffer] and readers[buffer] == 1
        if is_private and makes_rows(producer) and _pays(producer, step, buffer):
            step.producer = producer
            size_ring(step)
    moved = {step.producer for step in steps}
    return [step for step in steps if step not in moved]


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
    if step.source or not isinstance(step.head.op, ops.MaxPool | ops.AvgPool):
        return None
    read_again = any(step.head.input in node.inputs for node in step.epilogue)
    return None if read_again else step.reads[step.head.input]


def _pays(producer: Step, step: Step, buffer: Buffer) -> bool:
    chain, cache = [*producer.chain, step], step.isa.core.second_cache_bytes
    choices = [link.choice for link in chain if link.choice]
    if len(chain) > LONGEST_CHAIN or any(map(streams_weights, choices)):
        return False
    if 2 * _ring_rows(producer, step) > buffer.layout.height:
        return False
    if not step.choice:
        return buffer.layout.nbytes >= LEAST_POOLED_BYTES
    fits = sum(choice.weight_bytes for choice in choices) <= cache // 2
    return fits and buffer.layout.nbytes >= cache // 2 and not _may_hide_a_tie(producer)


def _may_hide_a_tie(producer: Step) -> bool:
    """`verify` cannot see into a ring. It can allow for a float that rounds to either side of a
    threshold, but not for what a convolution then makes of it."""
    nodes = [node for link in producer.chain for node in link.nodes]
    return any(node.type.element == F32 and not node.op.is_exact for node in nodes)
