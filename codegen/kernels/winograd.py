"""One row of a Winograd convolution: transform new input rows, multiply, and combine."""

from collections.abc import Sequence
from functools import reduce
from math import gcd

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.rows import RowsMade, rows_inside, tile_start
from qcompile.codegen.kernels.tiling import Tiling
from qcompile.codegen.microkernels.winograd import WinogradDot
from qcompile.codegen.operands import Scratch
from qcompile.codegen.steps import Step
from qcompile.codegen.tir import Builder, Expr, like, multiply_add, splat
from qcompile.ir import Array


class WinogradRows:
    """Call it with each output row, from the top down."""

    def __init__(self, k: Builder, step: Step, kernel: WinogradDot, tiling: Tiling) -> None:
        assert step.operand
        self.k, self.step, self.kernel, self.tiling = k, step, kernel, tiling
        self.source, self.layout = k.memory(step.operand, "float32"), step.operand.layout
        self.transformed_rows = RowsMade(k)
        # Transformed inputs lie as [row of the ring][product][run][phase][channel].
        self.ring = 1 << (kernel.conv.window.size[0] - 1).bit_length()
        self.runs, self.run_size = kernel.grid[1], kernel.phases * self.layout.pitch
        inputs = self.ring * kernel.products * self.runs * self.run_size
        self.inputs = k.memory(Scratch(4 * inputs), "float32")
        self.tile_size = tiling.columns * tiling.blocks * kernel.width
        self.products = k.memory(Scratch(4 * kernel.products * self.tile_size), "float32")

    def __call__(self, y: Expr) -> None:
        k, kernel, tiling, window = self.k, self.kernel, self.tiling, self.kernel.conv.window
        skipped, count = rows_inside(k, kernel, y)
        top = k.let(y * window.stride[0] - window.padding[0][0])
        with self.transformed_rows.missing(top + skipped, top + skipped + count) as row:
            self._transform(row)
        _, column_tiles, groups = tiling.counts(kernel)
        with k.loop(groups) as group, k.loop(column_tiles) as column_tile:
            run = k.let(tile_start(column_tile, tiling.columns, self.runs))
            block = k.let(tile_start(group, tiling.blocks, kernel.blocks))
            # The last product has the last tap alone, which the later phases may lack.
            last_phases = window.size[1] - (kernel.taps - 1) * kernel.phases
            is_short = last_phases < kernel.phases
            with k.loop(kernel.products - is_short) as product:
                self._multiply(top, (count, skipped), kernel.phases, product, run, block)
            if is_short:
                self._multiply(top, (count, skipped), last_phases, kernel.products - 1, run, block)
            with k.loop(tiling.columns) as column, k.loop(tiling.blocks) as index:
                cell = (column * tiling.blocks + index) * kernel.width
                self._combine(cell, y, self._first_output(run + column), block + index)

    def _first_output(self, run: Expr) -> Expr:
        return self.k.let(tile_start(run, self.kernel.outputs, self.step.head.type.shape[1]))

    def _place(self, row: Expr, product: Expr, run: Expr) -> Expr:
        return (
            ((row & (self.ring - 1)) * self.kernel.products + product) * self.runs + run
        ) * self.run_size

    def _transform(self, row: Expr) -> None:
        k, kernel = self.k, self.kernel
        lanes = gcd(self.run_size, kernel.width)
        with k.loop(self.runs) as run, k.loop(self.run_size // lanes) as part:
            left = self._first_output(run) * kernel.phases - kernel.conv.window.padding[1][0]
            start = k.let(self.layout.offset(row, left) + part * lanes)
            pixels = [
                k.let(self.source.load(start + n * self.run_size, lanes))
                for n in range(kernel.products)
            ]
            for product, factors in enumerate(kernel.input_factors):
                place = self._place(row, product, run) + part * lanes
                self.inputs.store(place, _weighted_sum(factors, pixels))

    def _multiply(
        self, top: Expr, rows: tuple[Expr, Expr], phases: int, product: Expr, run: Expr, block: Expr
    ) -> None:
        k, kernel, width = self.k, self.kernel, self.kernel.width
        weights, block_size = k.memory(kernel.weights, "float32"), kernel.weights.block_bytes // 4
        columns, blocks = range(self.tiling.columns), range(self.tiling.blocks)
        sums = [[k.variable(splat(0, width, "float32")) for _ in blocks] for _ in columns]
        with k.loop(*rows) as row, k.loop(phases) as phase, k.loop(kernel.steps) as channel:
            tap = (row * kernel.products + product) * kernel.phases + phase
            position = k.let(block * block_size + (tap * kernel.steps + channel) * width)
            w = [k.let(weights.load(position + b * block_size, width)) for b in blocks]
            place = k.let(
                self._place(top + row, product, run) + phase * self.layout.pitch + channel
            )
            for column in columns:
                x = k.let(splat(self.inputs.load(place + column * self.run_size), width))
                for total, weight in zip(sums[column], w, strict=True):
                    total.value = multiply_add(x, weight, total.value)
        for cell, total in enumerate(total for totals in sums for total in totals):
            self.products.store(product * self.tile_size + cell * width, total.value)

    def _combine(self, cell: Expr, y: Expr, left: Expr, block: Expr) -> None:
        places = (cell + product * self.tile_size for product in range(self.kernel.products))
        products = [self.k.let(self.products.load(place, self.kernel.width)) for place in places]
        for x, factors in enumerate(self.kernel.output_factors):
            finish(self.k, self.step, y, left + x, block, _weighted_sum(factors, products))


def _weighted_sum(factors: Array, values: Sequence[Expr]) -> Expr:
    (factor, first), *rest = (
        pair for pair in zip(factors.tolist(), values, strict=True) if pair[0]
    )
    return reduce(
        lambda total, pair: multiply_add(pair[1], like(first, pair[0]), total),
        rest,
        first * like(first, factor),
    )
