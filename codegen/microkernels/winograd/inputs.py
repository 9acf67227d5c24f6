"""The input stage of a Winograd convolution: transforms the inputs of a row of patches."""

from dataclasses import dataclass

import numpy as np

from qcompile.codegen.microkernels.winograd.axis import Axis, apply_matrix
from qcompile.codegen.storage.operands import Buffer, Scratch
from qcompile.codegen.tir import Builder, Expr, Memory, cast, splat, tile_start
from qcompile.common.integers import ceil_div, round_up
from qcompile.ir import Array, Node, ops


@dataclass(frozen=True, eq=False)
class TransformedInputs:
    """One of its rows is [vertical product][vertical phase][product][patch][phase][channel].

    With a plain vertical axis there is one such row for each input row, and no vertical indices.
    Integers wrap round on the way, which does no harm where the result fits.
    """

    node: Node
    vertical: Axis
    horizontal: Axis
    dtype: str
    lanes: int  # of `dtype` in a register
    slice_depth: int
    growth: float
    addends: Array  # [vertical product, product]: what makes each transformed input fit `dtype`

    @property
    def _padding(self) -> tuple[int, int]:
        assert isinstance(self.node.op, ops.Convolution)
        (top, _), (left, _) = self.node.op.window.padding
        return top, left

    @property
    def patches(self) -> int:
        return ceil_div(self.node.type.shape[1], self.horizontal.outputs)

    def patch_size(self, source: Buffer) -> int:
        return round_up(self.horizontal.phases * source.layout.pitch, self.slice_depth)

    def line_size(self, source: Buffer) -> int:
        """The elements for one vertical product and phase."""
        return self.horizontal.products * self.patches * self.patch_size(source)

    def row_size(self, source: Buffer) -> int:
        lines = 1 if self.vertical.is_plain else self.vertical.products * self.vertical.phases
        return lines * self.line_size(source)

    def rows_needed(self, first: Array, last: Array) -> tuple[Array, Array]:
        if self.vertical.is_plain:
            return first * self.vertical.stride, last * self.vertical.stride + self.vertical.size
        return first, last + 1

    def make_row(self, k: Builder, source: Buffer, row: Expr, into: Memory) -> None:
        layout, vertical, (top, left) = source.layout, self.vertical, self._padding
        memory = k.memory(source, layout.encoding.dtype)
        if vertical.is_plain:
            self._along_row(k, source, memory.at(k.let(layout.offset(row - top, -left))), 0, into)
            return
        horizontal, height = self.horizontal, self.node.type.shape[0]
        columns = (self.node.type.shape[1] + horizontal.taps - 1) * horizontal.stride
        size = columns * layout.pitch
        lanes, stride = min(size, self.lanes), round_up(size, self.lanes)
        itemsize = np.dtype(self.dtype).itemsize
        lines = k.memory(Scratch(vertical.products * stride * itemsize), self.dtype)
        first = k.let(tile_start(row, vertical.outputs, height) * vertical.stride - top)
        with k.loop(vertical.phases) as phase:
            rows = (first + phase + n * vertical.stride for n in range(vertical.products))
            starts = [k.let(layout.offset(y, -left)) for y in rows]
            with k.loop(ceil_div(size, lanes)) as part:
                at = k.let(tile_start(part, lanes, size))
                values = [k.let(cast(memory.load(s + at, lanes), self.dtype)) for s in starts]
                for product, value in enumerate(apply_matrix(k, vertical.input_matrix, values)):
                    lines.store(product * stride + at, value)
            with k.loop(vertical.products) as product:
                line = into.at((product * vertical.phases + phase) * self.line_size(source))
                self._along_row(k, source, lines.at(product * stride), product, line)

    def _along_row(
        self, k: Builder, source: Buffer, row: Memory, vertical_product: Expr, into: Memory
    ) -> None:
        axis, patch_size = self.horizontal, self.patch_size(source)
        size = axis.phases * source.layout.pitch
        lanes = min(size, self.lanes)
        addends = [
            splat(k.let(k.table(each.astype(self.dtype)).load(vertical_product)), lanes)
            if each.any()
            else None
            for each in self.addends.T
        ]
        if self.dtype == "float32" and (spare := patch_size - size):
            # The rest of a slice has zero weights, but those would not cancel a stale NaN.
            with k.loop(axis.products * self.patches) as number:
                into.store(number * patch_size + size, splat(0, spare, self.dtype))
        with k.loop(self.patches) as patch, k.loop(ceil_div(size, lanes)) as part:
            at = k.let(tile_start(part, lanes, size))
            first = k.let(tile_start(patch, axis.outputs, self.node.type.shape[1]) * size + at)
            loads = (row.load(first + n * size, lanes) for n in range(axis.products))
            values = apply_matrix(k, axis.input_matrix, [k.let(cast(x, self.dtype)) for x in loads])
            for product, (value, addend) in enumerate(zip(values, addends, strict=True)):
                place = (product * self.patches + patch) * patch_size + at
                into.store(place, value if addend is None else value + addend)
