"""What the microkernels that multiply numbers share: each has a variant for every instruction."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Microkernel, Tile
from qcompile.codegen.microkernels.cost import InnerLoop
from qcompile.codegen.microkernels.instructions import INSTRUCTIONS, Instruction, Ranges
from qcompile.codegen.storage.layout import Encoding
from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import Expr, cast, narrowest, splat
from qcompile.ir import F32, Codebook, Int, Node, ops

WIDENING_INSTRUCTIONS = 8  # with the load and the store of the wide sum, and the loop's restart


def instructions_for(node: Node, isa: InstructionSet) -> list[Instruction]:
    """Those of the target that take the layer's kind of number."""
    if not isinstance(node.op, ops.Conv):
        return []
    every = (kind(isa) for kind in INSTRUCTIONS.values())
    return [i for i in every if i.is_available() and i.is_float == (node.type.element == F32)]


class ProductKernel(Microkernel):
    reads_rings = True
    converts_inputs = False
    """True if it can widen its inputs at little cost, so that they may be stored as bytes."""

    def __init__(self, node: Node, instruction: Instruction) -> None:
        super().__init__(node, instruction.isa)
        self.instruction = instruction

    @classmethod
    def variants(cls, node: Node, isa: InstructionSet) -> Iterable[Microkernel]:
        return [cls(node, instruction) for instruction in instructions_for(node, isa)]

    @property
    def name(self) -> str:
        return f"{self.family}/{self.instruction.name}"

    @property
    def input_range(self) -> tuple[int, int]:
        """Of an integer input, with the zero that pads it."""
        element = self.node.input.type.element
        return (min(element.lo, 0), max(element.hi, 0)) if isinstance(element, Int) else (0, 0)

    @property
    def weight_range(self) -> tuple[int, int]:
        levels = self.conv.codebook.levels
        return min(int(levels.min()), 0), max(int(levels.max()), 0)

    @property
    def has_levels_by_filter(self) -> bool:
        return isinstance(self.conv.weight, Codebook) and len(self.conv.weight.levels) > 1

    @cached_property
    def encoding(self) -> Encoding:
        """How its input is stored. Only bytes are shifted to make them fit."""
        dtype, (lo, hi) = self.instruction.input_dtype, self.input_range
        if np.dtype(dtype).itemsize == 1:
            return Encoding.fitting(dtype, lo, hi)
        if self.converts_inputs and not self.instruction.is_float and hi - lo <= 255:
            return Encoding.fitting("uint8", lo, hi)
        return Encoding(dtype)

    @property
    def stored_range(self) -> tuple[int, int]:
        lo, hi = self.input_range
        return lo + self.encoding.zero, hi + self.encoding.zero

    def is_exact(self) -> bool:
        """Whether the instruction can take the stored inputs and the weights as they are."""
        instruction = self.instruction
        return instruction.is_float or instruction.is_exact_for(
            Ranges(self.stored_range, self.weight_range)
        )

    @property
    def has_gaps(self) -> bool:
        """Whether a pixel's channels leave part of their last slice empty."""
        return self.node.input.type.channels % self.instruction.slice_depth != 0

    @property
    def reads_spare_floats(self) -> bool:
        """Past the last channel may lie a NaN or an infinity, which no zero weight cancels."""
        return (
            self.instruction.is_float and self.has_gaps and not self.input_format.encoding.gapless
        )

    def initial_sum(self, tile: Tile, block: Expr) -> Expr:
        """Zero, less what the shift of the stored inputs will add."""
        if not (zero := self.encoding.zero):
            return splat(0, self.width, self.instruction.sum_dtype)
        excess = narrowest(self.by_block(-zero * np.add(*self.conv.codebook.signed_sums)))
        return tile.k.let(cast(tile.k.table(excess).load(block * self.width, self.width), "int32"))

    def loop_over(self, slices: int, run: int | None = None) -> InnerLoop:
        """The cost of so many slices. Narrow sums are widened after every `run` of them."""
        instruction = self.instruction
        parts, weight_bytes = (
            instruction.parts_per_slice,
            np.dtype(instruction.weight_dtype).itemsize,
        )
        loop = InnerLoop(
            slices,
            block_bytes=slices * instruction.slice_depth * self.width * weight_bytes,
            multiplies=parts * instruction.multiplies,
            others=parts * instruction.others,
            latency=parts * instruction.latency,
            pixel_others=0 if self.isa.is_x86 else parts * instruction.pixel_others,
            weight_others=parts * instruction.weight_others,
            pixels_together=instruction.pixels_together,
            weight_loads=parts,
            pixel_registers=instruction.pixel_registers,
            registers_per_block=instruction.registers,
            passes=instruction.passes,
            spare_registers=instruction.spare_registers,
        )
        if not (instruction.narrow_dtype and run):
            return loop
        return replace(loop, others=loop.others + WIDENING_INSTRUCTIONS / run)
