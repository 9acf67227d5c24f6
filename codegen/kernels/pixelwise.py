"""Loops over a row's pixels and blocks, for kernels that make each block on its own."""

from collections.abc import Callable

from qcompile.codegen.kernels.epilogue import NARROWED_TOGETHER, finish
from qcompile.codegen.kernels.registry import row_kernel
from qcompile.codegen.microkernels import Result
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.tir import Builder, Expr, tile_start
from qcompile.common.integers import ceil_div
from qcompile.ir import ops

Part = tuple[Expr, int]
"""The first of some columns or blocks, and how many there are."""


def each_block(
    k: Builder,
    step: Step,
    y: Expr,
    values: Callable[[Expr, list[Expr]], list[Expr]],
    of_columns: Part | None = None,
    of_blocks: Part | None = None,
) -> None:
    """Finish one row or a part of it, a few vectors at a time.

    `values(x, blocks)` gives a pixel's blocks.
    """
    first_column, width = of_columns or (0, step.head.type.shape[1])
    first_block, count = of_blocks or (0, step.blocks)
    blocks = min(count, NARROWED_TOGETHER)
    if count % blocks and count < 4 * blocks:  # overlapping would waste too much
        blocks = max(n for n in range(1, blocks) if count % n == 0)
    pixels = min(width, NARROWED_TOGETHER // blocks)
    with k.loop(ceil_div(width, pixels)) as run, k.loop(ceil_div(count, blocks)) as group:
        left = k.let(first_column + tile_start(run, pixels, width))
        first = k.let(first_block + tile_start(group, blocks, count))
        numbers = [first + n for n in range(blocks)]
        results = [
            Result(y, x, block, value)
            for x in (left + n for n in range(pixels))
            for block, value in zip(numbers, values(x, numbers), strict=True)
        ]
        finish(k, step, results)


@row_kernel(ops.Elementwise)
def apply(k: Builder, step: Step, op: ops.Elementwise, y: Expr) -> None:
    """Elementwise ops that could not join the step before them."""
    each_block(k, step, y, lambda x, blocks: [None] * len(blocks))
