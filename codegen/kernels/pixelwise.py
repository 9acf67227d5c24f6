"""Vectorised kernels that make one block of one pixel at a time, and then run the epilogue."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qcompile.codegen.kernels.epilogue import finish, widened
from qcompile.codegen.kernels.rows import tile_start
from qcompile.codegen.steps import Step
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    cast,
    interleave,
    join,
    maximum,
    minimum,
    splat,
)
from qcompile.ir import Array, Bits, ops

MOST_UNROLLED = 3
RUN, MOST_RUN_PITCH = 16, 4


@contextmanager
def each_pixel(k: Builder, step: Step) -> Iterator[tuple[Expr, Expr]]:
    height, width, _ = step.head.type.shape
    with k.tasks(height) as y, k.loop(width) as x:
        yield y, x


def apply(k: Builder, step: Step) -> None:
    with each_pixel(k, step) as (y, x), k.loop(step.blocks) as block:
        finish(k, step, y, x, block, None)


def ingest(k: Builder, step: Step) -> None:
    """Reads the caller's channels-first input, and never past its end."""
    assert step.port
    tensor, source = step.head.type, k.memory(step.port, "float32")
    if _takes_runs(step):
        _ingest_runs(k, step, source)
        return
    with each_pixel(k, step) as (y, x), k.loop(step.blocks) as block:
        first = block * step.width
        if tensor.pixels == 1 and tensor.channels % step.width == 0:
            value = source.load(first, step.width)
        else:
            channels = (minimum(first + lane, tensor.channels - 1) for lane in range(step.width))
            value = join(
                [source.load(c * tensor.pixels + y * tensor.shape[1] + x) for c in channels]
            )
        finish(k, step, y, x, block, value)


def _takes_runs(step: Step) -> bool:
    if step.reads or len(step.writes) > 1 or isinstance(step.writes[0].node.type.element, Bits):
        return False
    return step.writes[0].layout.pitch <= MOST_RUN_PITCH and step.head.type.shape[1] >= RUN


def _ingest_runs(k: Builder, step: Step, source: Memory) -> None:
    """An image's few channels would leave a vector mostly empty, so it holds a run of pixels."""
    (height, width, channels), pitch = step.head.type.shape, step.writes[0].layout.pitch
    with k.tasks(height) as y, k.loop(-(-width // RUN)) as run:
        x = k.let(tile_start(run, RUN, width))
        planes = [k.let(source.load((c * height + y) * width + x, RUN)) for c in range(channels)]
        finish(k, step, y, x, 0, interleave(planes + planes[-1:] * (pitch - channels)), RUN)


def ingest_pixels(k: Builder, step: Step, values: Array) -> None:
    """Reads rows of pixels in bytes instead. A byte stands for `values[channel, byte]`."""
    assert step.port
    (_, width, channels), source = step.head.type.shape, k.memory(step.port, "uint8")
    with each_pixel(k, step) as (y, x):
        pixel = (y * width + x) * channels
        lanes = [
            k.let(k.table(values).load(cast(source.load(pixel + c), "int32") + 256 * c))
            for c in range(channels)
        ]
        finish(k, step, y, x, 0, join(lanes + lanes[-1:] * (step.width - channels)))


def pool(k: Builder, step: Step) -> None:
    with k.tasks(step.head.type.shape[0]) as y:
        pool_row(k, step, y)


def pool_row(k: Builder, step: Step, y: Expr) -> None:
    op, source = step.head.op, step.reads[step.head.input]
    assert isinstance(op, ops.Pooling)
    layout = source.layout
    memory = k.memory(source, layout.encoding.dtype)
    rows, columns = _Axis(k, op, 0, layout.height), _Axis(k, op, 1, layout.width)
    with k.loop(step.head.type.shape[1]) as x, k.loop(step.blocks) as block:

        def load(row: Expr, column: Expr) -> Expr:
            return memory.load(layout.offset(row, column) + block * step.width, step.width)

        if op.averages:
            result = k.variable(splat(0, step.width, "float32"))
        else:
            result = k.variable(load(rows.first(y), columns.first(x)))
        with rows.taps(y) as row, columns.taps(x) as column:
            value = load(row, column)
            result.value = result.value + value if op.averages else maximum(result.value, value)
        if op.averages:
            divisor = splat(1, 1, "int32") * rows.divisor(y) * columns.divisor(x)
            result.value /= splat(cast(divisor, "float32"), step.width)
        finish(k, step, y, x, block, widened(result.value, source))


class _Axis:
    """Where each output's inputs lie along one axis."""

    def __init__(self, k: Builder, op: ops.Pooling, axis: int, length: int) -> None:
        self.k, self.averages = k, op.averages
        self.spans, self.divisors = op.spans(axis, length), op.divisors(axis, length)

    def first(self, output: Expr) -> Expr:
        return self.k.look_up([span.start for span in self.spans], output)

    def divisor(self, output: Expr) -> Expr:
        return self.k.look_up(self.divisors, output)

    @contextmanager
    def taps(self, output: Expr) -> Iterator[Expr]:
        counts = np.array([len(span) for span in self.spans])
        count, most = self.k.look_up(counts, output), int(counts.max())
        # A maximum may read an input twice, so a short window repeats its last and needs no branch.
        unroll = most <= MOST_UNROLLED and (not self.averages or counts.min() == most)
        with self.k.loop(most if unroll else count, unroll=unroll) as tap:
            index = minimum(tap, count - 1) if unroll else tap
            yield self.first(output) + index * self.spans[0].step
