"""The kernel of every pool, which covers nearest resizing too."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qcompile.codegen.kernels.lanes import widened
from qcompile.codegen.kernels.pixelwise import each_block
from qcompile.codegen.kernels.registry import row_kernel
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.tir import Builder, Expr, cast, divide, maximum, minimum, splat
from qcompile.ir import F32, ops

MOST_UNROLLED = 3


@row_kernel(ops.Pooling)
def pool(k: Builder, step: Step, op: ops.Pooling, y: Expr) -> None:
    source = step.reads[step.head.input]
    layout = source.layout
    memory = k.memory(source, layout.encoding.dtype)
    rows, columns = _Axis(k, op, 0, layout.height), _Axis(k, op, 1, layout.width)

    def pooled(x: Expr, blocks: list[Expr]) -> list[Expr]:
        def load(row: Expr, column: Expr) -> list[Expr]:
            pixel = memory.at(k.let(layout.offset(row, column)))
            return [pixel.load(block * step.width, step.width) for block in blocks]

        dtype = "float32" if step.head.type.element == F32 else "int32"
        zeros = [splat(0, step.width, dtype)] * len(blocks)
        results = list(
            map(k.variable, zeros if op.averages else load(rows.first(y), columns.first(x)))
        )
        with rows.taps(y) as row, columns.taps(x) as column:
            for result, value in zip(results, load(row, column), strict=True):
                if op.averages:
                    result.value += widened(value, source)
                else:
                    result.value = maximum(result.value, value)
        if not op.averages:
            return [widened(result.value, source) for result in results]
        divisor = splat(1, 1, "int32") * rows.divisor(y) * columns.divisor(x)
        divisors = splat(cast(divisor, dtype), step.width)
        if dtype == "int32":
            return [divide(result.value, divisors)[0] for result in results]
        return [result.value / divisors for result in results]

    each_block(k, step, y, pooled)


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
