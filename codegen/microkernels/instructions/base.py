"""One way to multiply inputs by weights and add them up, which several microkernels can use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from qcompile.codegen.microkernels.filters import FilterBlocks
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    Variable,
    by_register,
    dtype_of,
    intrinsic,
    reinterpret,
    splat,
    vector_type,
)
from qcompile.ir import Array

INSTRUCTIONS: dict[str, type[Instruction]] = {}
"""Every subclass that has a `name` adds itself."""
TileSums = Sequence[Sequence[Variable]]
"""By pixel, and then by block."""


@dataclass(frozen=True)
class Ranges:
    """The least and greatest integers that an instruction is given, as they are stored."""

    inputs: tuple[int, int]
    weights: tuple[int, int]

    @property
    def largest_product(self) -> int:
        return max(map(abs, self.inputs)) * max(map(abs, self.weights))


class Instruction:
    """Adds the products of `inputs_per_lane` inputs and weights to each lane of a block of sums."""

    name: ClassVar[str]
    """It is part of the kernel's name in stored tunings, so it must never change."""
    input_dtype: ClassVar[str]
    weight_dtype: ClassVar[str]
    inputs_per_lane: ClassVar[int] = 1
    parts_per_slice: ClassVar[int] = 1
    """How many times `add_slice` multiplies."""
    pixels_together: ClassVar[int] = 1
    """How many pixels one instruction serves."""
    passes: ClassVar[int] = 1
    """How many times `summing` runs its body, each time for a share of a block's lanes."""
    adds_vectors: ClassVar[bool] = True
    """False if it has no `multiply_add`, and works through `add_slice` alone."""
    may_unroll: ClassVar[bool] = True
    """False if LLVM, given several slices at once, would load them all first and spill."""
    narrow_dtype: ClassVar[str | None] = None
    """If set, `multiply_add` sums into lanes of this type, which `widen` empties before they can
    overflow."""

    # For the cost model, of one `multiply_add` on one register.
    multiplies: float = 1
    others: ClassVar[float] = 0
    weight_others: ClassVar[float] = 0  # to prepare a register of weights, for all pixels
    pixel_others: ClassVar[float] = 1  # to broadcast a pixel's inputs, where loads cannot
    latency: ClassVar[int] = 4
    spare_registers: ClassVar[int] = 1
    pixel_registers: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            INSTRUCTIONS[cls.name] = cls

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.width = isa, isa.block_width

    def is_available(self) -> bool:
        return True

    def is_exact_for(self, ranges: Ranges) -> bool:
        """Asked only of integer instructions."""
        return _fits(ranges.inputs, self.input_dtype) and _fits(ranges.weights, self.weight_dtype)

    def arrange(self, filters: FilterBlocks, values: Array, zero: int = 0) -> Array:
        """Weights in the order in which it reads them; the last axis holds one lane's."""
        return filters.arrange(values, self.inputs_per_lane, zero)

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        """`x` and `w` hold `inputs_per_lane` neighbouring elements for each lane of `total`."""
        raise NotImplementedError

    def widen(self, narrow: Expr) -> Expr:
        """Narrow sums as int32 lanes."""
        raise NotImplementedError

    def by_narrow_lane(self, weights: Array) -> Array:
        """`weights[..., part, lane, input]` as [..., narrow lane, the weights that it sums]."""
        *outer, parts, lanes, inputs = weights.shape
        per_lane = 4 // np.dtype(self.narrow_dtype).itemsize
        split = weights.reshape(*outer, parts, lanes * per_lane, inputs // per_lane)
        return np.moveaxis(split, -3, -2).reshape(*outer, lanes * per_lane, -1)

    def add_slice(
        self, k: Builder, sums: TileSums, inputs: Sequence[Memory], weights: Sequence[Memory]
    ) -> None:
        """Add each pixel's slice of `inputs` times each block's `weights` to its `sums`."""
        for part in range(self.parts_per_slice):
            vectors = [self.load_weights(k, block, part) for block in weights]
            for totals, pixel in zip(sums, inputs, strict=True):
                x = pixel.load(part * self.inputs_per_lane, self.inputs_per_lane)
                x = k.let(self.broadcast(x))
                for total, w in zip(totals, vectors, strict=True):
                    total.value = self.multiply_add(total.value, x, w)

    @contextmanager
    def summing(self, k: Builder, sums: TileSums) -> Iterator[None]:
        """Encloses the calls of `add_slice`, which may keep the lanes in an order of its own."""
        yield

    def load_weights(self, k: Builder, block: Memory, part: int) -> Expr:
        size = self.width * self.inputs_per_lane
        return k.let(block.load(part * size, size))

    def broadcast(self, x: Expr) -> Expr:
        """One lane's inputs, in every lane."""
        if self.inputs_per_lane == 1:
            return splat(x, self.width)
        bits = 8 * np.dtype(self.input_dtype).itemsize * self.inputs_per_lane
        return reinterpret(splat(reinterpret(x, f"int{bits}"), self.width), dtype_of(x))

    def call(self, name: str, dtype: str, *vectors: Expr) -> Expr:
        """An LLVM intrinsic that gives a register of `dtype`, on each register of a block."""
        result = vector_type(dtype, self.isa.vector_bits // (8 * np.dtype(dtype).itemsize))
        return by_register(self.registers, partial(intrinsic, name, result), *vectors)

    @property
    def registers(self) -> int:
        """How many a block of sums fills."""
        return self.isa.block_registers

    @property
    def slice_depth(self) -> int:
        """The input channels in a slice."""
        return self.inputs_per_lane * self.parts_per_slice

    @property
    def is_float(self) -> bool:
        return self.input_dtype == "float32"

    @property
    def sum_dtype(self) -> str:
        return "float32" if self.is_float else "int32"


def _fits(ends: tuple[int, int], dtype: str) -> bool:
    return bool(np.iinfo(dtype).min <= ends[0] and ends[1] <= np.iinfo(dtype).max)
