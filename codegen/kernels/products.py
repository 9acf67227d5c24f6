"""Products of two float matrices that are both made at run time."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.registry import tiled_kernel
from qcompile.codegen.microkernels import Result
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import Builder, Expr, Memory, divide, multiply_add, splat, tile_start
from qcompile.common.integers import ceil_div
from qcompile.ir import ops

BUSY_SUMS = 8  # with fewer, each multiplication waits for the one before
MOST_ROWS, MOST_VECTORS = 8, 4
ROWS_PER_TASK = 24


class Matrix(NamedTuple):
    first: Memory
    down: int  # from one row to the next
    across: int = 1


Sum = tuple[Expr, Expr, Expr]
"""A row of a product, a column, and the vector that starts there."""


def multiply(
    k: Builder,
    isa: InstructionSet,
    a: Matrix,
    b: Matrix,
    sizes: tuple[int, int, int],
    lanes: int,
    store: Callable[[Sequence[Sum]], None],
) -> None:
    """`sizes` are the rows of `a`, its columns, and those of `b`, which are neighbours.

    The last tiles overlap those before them, so `store` may get a value twice.
    """
    rows, depth, columns = sizes
    height, vectors = _register_tile(isa, rows, ceil_div(columns, lanes), lanes)
    width = min(vectors * lanes, columns)
    starts = [min(n * lanes, width - lanes) for n in range(vectors)]
    with k.loop(ceil_div(columns, width)) as across, k.loop(ceil_div(rows, height)) as down:
        top = k.let(tile_start(down, height, rows))
        first = k.let(tile_start(across, width, columns))
        sums = [[k.variable(splat(0, lanes, "float32")) for _ in starts] for _ in range(height)]
        with k.loop(depth) as term:
            factors = [k.let(b.first.load(term * b.down + first + n, lanes)) for n in starts]
            column = a.first.at(top * a.down + term * a.across)
            for row, totals in enumerate(sums):
                x = k.let(splat(column.load(row * a.down), lanes))
                for total, factor in zip(totals, factors, strict=True):
                    total.value = multiply_add(x, factor, total.value)
        cells = product(range(height), enumerate(starts))
        store([(top + row, first + start, sums[row][n].value) for row, (n, start) in cells])


def _register_tile(isa: InstructionSet, rows: int, vectors: int, lanes: int) -> tuple[int, int]:
    registers = isa.registers // ceil_div(lanes, isa.lanes)

    def cost(tile: tuple[int, int]) -> float:
        height, width = tile
        turn = max(height * width, BUSY_SUMS) + (height + width) / 4
        return ceil_div(rows, height) * ceil_div(vectors, width) * turn

    def fits(tile: tuple[int, int]) -> bool:
        height, width = tile
        # For ARM, LLVM loads every row's factor before it uses the first.
        return tile == (1, 1) or (height + 1) * width + (2 if isa.is_x86 else height) <= registers

    tiles = product(range(1, min(rows, MOST_ROWS) + 1), range(1, min(vectors, MOST_VECTORS) + 1))
    return min(filter(fits, tiles), key=cost)


@tiled_kernel(ops.MatMul)
def matrix_product(k: Builder, step: Step, op: ops.MatMul) -> None:
    a, b = (step.reads[x] for x in step.head.inputs)
    height, width, _ = step.head.type.shape
    count, runs = min(width, ROWS_PER_TASK), ceil_div(width, ROWS_PER_TASK)
    with k.tasks(height * runs) as task:
        y, run = map(k.let, divide(task, runs))
        x = k.let(tile_start(run, count, width))

        def store(sums: Sequence[Sum]) -> None:
            results = [Result(y, x + row, divide(at, step.width)[0], v) for row, at, v in sums]
            finish(k, step, results)

        left = Matrix(k.memory(a, "float32").at(a.layout.offset(y, x)), a.layout.pixel_stride)
        right = Matrix(k.memory(b, "float32").at(b.layout.offset(y, 0)), b.layout.pixel_stride)
        sizes = count, a.node.type.channels, step.blocks * step.width
        multiply(k, step.isa, left, right, sizes, step.width, store)
