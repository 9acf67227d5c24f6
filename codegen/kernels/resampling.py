"""The kernel that resizes with a filter."""

from collections.abc import Iterator
from contextlib import contextmanager

from qcompile.codegen.kernels.pixelwise import each_block
from qcompile.codegen.kernels.registry import row_kernel
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.tir import Builder, Expr, multiply_add, splat
from qcompile.ir import ops

MOST_UNROLLED = 2  # taps of one axis


@row_kernel(ops.Resample)
def resample(k: Builder, step: Step, op: ops.Resample, y: Expr) -> None:
    source = step.reads[step.head.input]
    memory = k.memory(source, "float32")

    @contextmanager
    def taps(axis: int, output: Expr) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the input rows or columns of one output, each with its weight."""
        indices, weights = op.taps(axis)
        count = indices.shape[1]
        with k.loop(count, unroll=count <= MOST_UNROLLED) as tap:
            at = output * count + tap
            yield k.look_up(indices.ravel(), at), k.table(weights).load(at)

    def sums(x: Expr, blocks: list[Expr]) -> list[Expr]:
        totals = [k.variable(splat(0, step.width, "float32")) for _ in blocks]
        with taps(0, y) as (row, row_weight), taps(1, x) as (column, column_weight):
            pixel = memory.at(k.let(source.layout.offset(row, column)))
            weight = k.let(splat(row_weight * column_weight, step.width))
            for total, block in zip(totals, blocks, strict=True):
                value = pixel.load(block * step.width, step.width)
                total.value = multiply_add(value, weight, total.value)
        return [total.value for total in totals]

    each_block(k, step, y, sums)
