"""A tile's sums in registers, and how long they may stay in narrow lanes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from qcompile.codegen.microkernels.instructions import Instruction
from qcompile.codegen.tir import Builder, Expr, Variable, splat
from qcompile.ir import Array


class Span(NamedTuple):
    """The iterations of one loop."""

    most: int
    length: Expr
    first: Expr = 0

    @classmethod
    def whole(cls, length: int) -> "Span":
        return cls(length, length)


def longest_run(instruction: Instruction, weights: Array, inputs: tuple[int, int]) -> int:
    """How many slices can be summed before narrow sums must be widened; 0 if not even one.

    `weights` are [sum, outer loop, inner loop, slice, part, lane, input]. They are known, so their
    real signs and sizes bound a sum far better than their type does. A run is a whole number of
    loops, or else divides the slices.
    """
    outer, inner, slices = weights.shape[1:4]
    if not instruction.narrow_dtype:
        return outer * inner * slices
    by_lane = instruction.by_narrow_lane(weights)
    terms = [by_lane[..., n].astype(np.int32) for n in range(by_lane.shape[-1])]
    lo, hi = min(inputs[0], 0), max(inputs[1], 0)
    highest = sum(np.maximum(w * lo, w * hi) for w in terms)
    lowest = sum(np.minimum(w * lo, w * hi) for w in terms)
    limits = np.iinfo(instruction.narrow_dtype)
    divisors = [n for n in range(slices, 0, -1) if slices % n == 0]
    for run in (outer * inner * slices, inner * slices, *divisors):
        shape = -1, run, by_lane.shape[-2]
        most, least = np.reshape(highest, shape).sum(1), np.reshape(lowest, shape).sum(1)
        if limits.min <= least.min() and most.max() <= limits.max:
            return run
    return 0


class Sums:
    """A variable for each block of each pixel. Add to `cells` inside `loops` or `run`."""

    def __init__(
        self, k: Builder, instruction: Instruction, pixels: int, initial: Sequence[Expr]
    ) -> None:
        self._k, self._instruction = k, instruction
        self._totals = [[k.variable(value) for value in initial] for _ in range(pixels)]
        self.cells: list[list[Variable]] = self._totals

    @property
    def values(self) -> list[list[Expr]]:
        return [[total.value for total in totals] for totals in self._totals]

    @contextmanager
    def run(self) -> Iterator[None]:
        """For an instruction with narrow sums: starts them at zero, and widens them at the end."""
        dtype = self._instruction.narrow_dtype
        if not dtype:
            with self._instruction.summing(self._k, self.cells):
                yield
            return
        zero = splat(0, self._instruction.width * 4 // np.dtype(dtype).itemsize, dtype)
        self.cells = [[self._k.variable(zero) for _ in totals] for totals in self._totals]
        yield
        for totals, cells in zip(self._totals, self.cells, strict=True):
            for total, cell in zip(totals, cells, strict=True):
                total.value += self._instruction.widen(cell.value)

    @contextmanager
    def loops(
        self, outer: Span, inner: Span, slices: int, run: int
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Three nested loops, cut into runs of at most `run` slices; yields their indices."""
        length = slices if run >= slices else gcd(run, slices)
        spans = [outer, inner, Span.whole(slices // length), self._innermost(length)]
        first_in_run = next(n for n in range(4) if prod(s.most for s in spans[n:]) <= run)
        with ExitStack() as stack:
            indices = []
            for number, span in enumerate(spans):
                if number == first_in_run:
                    stack.enter_context(self.run())
                # Unrolled, neighbouring taps would share inputs, which LLVM then keeps and spills.
                count = self._k.hidden(span.length) if number < 3 else span.length
                indices.append(stack.enter_context(self._k.loop(count, span.first)))
            yield indices[0], indices[1], indices[2] * length + indices[3]

    def _innermost(self, length: int) -> Span:
        if self._instruction.may_unroll or length == 1:
            return Span.whole(length)
        # LLVM cannot see into a table, and leaves a loop of unknown length alone.
        return Span(length, self._k.let(self._k.table(np.array([length], np.int32)).load(0)))
