"""The numbers of one layer under Winograd's method: its matrices, and how large its values grow.

On integers the method is exact. The sums may wrap round 32 bits, but the outputs are right modulo
2^32, and are known to be small enough to be recovered from that.
"""

from functools import cached_property
from math import isqrt

import numpy as np

from qcompile.codegen.microkernels.direct import can_be_gapless
from qcompile.codegen.microkernels.filters import FilterBlocks
from qcompile.codegen.microkernels.instructions import Instruction, Ranges
from qcompile.codegen.microkernels.products import ProductKernel
from qcompile.codegen.microkernels.sums import longest_run
from qcompile.codegen.microkernels.winograd.axis import MOST_PRODUCTS, Axis, axis
from qcompile.ir import Array, Int, Node

MOST_ACCURATE_PRODUCTS = 6  # with more, floats round too coarsely to transform both axes


class WinogradArithmetic(ProductKernel):
    """All of the microkernel that writes no code."""

    converts_inputs = True

    def __init__(self, node: Node, instruction: Instruction, patch: tuple[int, int]) -> None:
        super().__init__(node, instruction)
        self.patch, self.keeps_zeros_exact = patch, not instruction.is_float
        window = self.conv.window
        self.vertical: Axis = axis(window.size[0], window.stride[0], patch[0])
        self.horizontal: Axis = axis(window.size[1], window.stride[1], patch[1])

    def applies(self) -> bool:
        if (
            self.conv.window.dilation != (1, 1)
            or self.has_levels_by_filter
            or self.reads_spare_floats
        ):
            return False
        most = MOST_PRODUCTS if self.vertical.is_plain else MOST_ACCURATE_PRODUCTS
        for each, length in zip(
            (self.vertical, self.horizontal), self.node.type.shape, strict=False
        ):
            saves = each.is_plain or (each.taps > 1 and each.products <= most)
            if not saves or length < each.outputs:
                return False
        return self.instruction.is_float or (self._fits_integers() and self._first_run != 0)

    def _fits_integers(self) -> bool:
        element = self.node.type.element
        assert isinstance(element, Int)
        if max(-element.lo, element.hi) * (self._scale & -self._scale) >= 2**31:
            return False
        growth = self.vertical.least_growth * self.horizontal.least_growth
        if growth > self._most_growth or not self.is_exact():
            return False
        largest = int(np.abs(self._filter_matrix).sum(1).max()) * max(map(abs, self.weight_range))
        return self.instruction.is_exact_for(Ranges(self._transformed_range, (-largest, largest)))

    @property
    def _scale(self) -> int:
        return self.vertical.scale * self.horizontal.scale

    @property
    def _products(self) -> int:
        return self.vertical.products * self.horizontal.products

    @property
    def _most_growth(self) -> int:
        largest = max(1, *map(abs, self.weight_range))
        return int(np.iinfo(self.instruction.weight_dtype).max) // largest

    @cached_property
    def _matrices(self) -> list[tuple[Array, Array]]:
        """The filter's and the outputs', for each axis."""
        vertical, horizontal = self.vertical, self.horizontal
        if self.instruction.is_float:
            return [vertical.float_matrices(), horizontal.float_matrices()]
        first, second = vertical.least_growth, horizontal.least_growth
        if self.instruction.weight_dtype != "int8":  # bytes have no room to spare
            room = self._most_growth
            first = 1 if vertical.is_plain else max(first, min(isqrt(room), room // second))
            second = room // first
        return [vertical.integer_matrices(first), horizontal.integer_matrices(second)]

    @cached_property
    def _is_gapless(self) -> bool:
        return self.has_gaps and can_be_gapless(self.node.input)

    @property
    def _phases(self) -> int:
        """Those along a row. Without gaps between pixels, they count as more channels instead."""
        return 1 if self._is_gapless else self.horizontal.phases

    @cached_property
    def _filter_matrix(self) -> Array:
        """From the stored taps to [product][vertical phase][phase]."""
        (vertical, _), (horizontal, _) = self._matrices
        rows = np.kron(vertical, np.eye(self.vertical.phases))[:, : self.vertical.size]
        columns = np.kron(horizontal, np.eye(self._phases))[:, : self._filters.shape[2]]
        both = np.kron(rows, columns).reshape(
            len(vertical), -1, len(horizontal), self._phases, rows.shape[1] * columns.shape[1]
        )
        return both.transpose(0, 2, 1, 3, 4).reshape(-1, both.shape[-1])

    @cached_property
    def _filters(self) -> FilterBlocks:
        outputs, rows, columns, inputs = self.conv.weight.shape
        if self._is_gapless:
            columns, inputs = self.horizontal.taps, self.horizontal.phases * inputs
        return FilterBlocks(
            (outputs, rows, columns, inputs), 1, self.width, self.instruction.slice_depth
        )

    def _arrange(self, values: Array) -> Array:
        if self._is_gapless:
            values = np.pad(values, [(0, 0), (0, 0), (0, self.horizontal.spare_inputs), (0, 0)])
        shaped = values.reshape(-1, *self._filters.shape[1:])
        return self.instruction.arrange(self._filters, shaped)

    def _transformed(self, packed: Array) -> Array:
        """As [block and product, vertical phase, phase, slice, part, lane, input]."""
        taps = packed.reshape(len(packed), self._filter_matrix.shape[1], -1)
        mixed = (self._filter_matrix.astype(np.float32) @ taps.astype(np.float32)).astype(np.int16)
        return mixed.reshape(-1, self.vertical.phases, self._phases, *packed.shape[3:])

    @cached_property
    def _input_bounds(self) -> tuple[Array, Array, Array]:
        """For each product: its inputs' least and greatest value, and the sum of its factors."""
        factors = np.einsum("ia,jb->ijab", self.vertical.input_matrix, self.horizontal.input_matrix)
        positive, negative = np.maximum(factors, 0).sum((2, 3)), np.minimum(factors, 0).sum((2, 3))
        lo, hi = self.input_range
        return positive * lo + negative * hi, positive * hi + negative * lo, positive + negative

    @cached_property
    def _offsets(self) -> Array:
        """What each product's inputs are shifted by, to fit the instruction's type."""
        lo, hi, _ = self._input_bounds
        if self.instruction.input_dtype == "uint8":
            return -lo
        return -((lo + hi + 1) // 2) if self.instruction.input_dtype == "int8" else 0 * lo

    @property
    def _transformed_range(self) -> tuple[int, int]:
        lo, hi, _ = self._input_bounds
        return int((lo + self._offsets).min()), int((hi + self._offsets).max())

    def _run_of(self, values: Array) -> int:
        weights = self._transformed(self._arrange(values))
        return longest_run(self.instruction, weights, self._transformed_range)

    @cached_property
    def _first_run(self) -> int | None:
        """The first block's run of narrow sums, which stands for all in the cost."""
        return (
            self._run_of(self.conv.values[: self.width]) if self.instruction.narrow_dtype else None
        )

    @cached_property
    def _run(self) -> int:
        return (
            self._run_of(self.conv.values)
            if self.instruction.narrow_dtype
            else self.inner_loop.slices
        )

    @cached_property
    def _excess(self) -> Array:
        """What the inputs' offsets add to each output of a patch: [row, column, channel]."""
        taps = self._arrange(self.conv.values).sum((3, 4, 6), dtype=np.int64)
        taps = taps.reshape(self.blocks, -1, self.width)
        mixed = self._filter_matrix.astype(np.int64) @ taps
        sums = mixed.reshape(self.blocks, *self._offsets.shape, -1, self.width).sum(3)
        (_, down), (_, across) = self._matrices
        excess = np.einsum("ya,xb,ab,nabl->yxnl", down, across, self._offsets, sums)
        return excess.reshape(*self.patch, -1).astype(np.int32)
