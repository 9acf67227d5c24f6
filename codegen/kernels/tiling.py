"""Chooses how many pixels and channels a convolution holds in registers."""

from collections.abc import Iterator
from dataclasses import dataclass

from qcompile.codegen.microkernels import Microkernel
from qcompile.codegen.microkernels.base import CACHED_WEIGHTS, LOAD_COST, NEAREST_CACHE
from qcompile.codegen.microkernels.winograd import WinogradDot
from qcompile.codegen.steps import Step

VECTOR_UNITS = 2
ARM_LOAD_FACTOR = 4  # small ARM cores have one load port, which shares issue slots


@dataclass(frozen=True)
class Tiling:
    """Where a tile does not divide the output, the last one overlaps its neighbour."""

    rows: int
    columns: int
    blocks: int

    def counts(self, kernel: Microkernel) -> tuple[int, int, int]:
        """How many tiles there are along rows, columns and blocks."""
        height, width = kernel.grid
        return -(-height // self.rows), -(-width // self.columns), -(-kernel.blocks // self.blocks)


def candidates(step: Step) -> list[Tiling]:
    """Every tile that fits the registers, best first."""
    kernel = step.microkernel
    assert kernel
    by_row = step.follower or isinstance(kernel, WinogradDot)
    tilings = (tiling for tiling in _fitting(kernel) if tiling.rows == 1 or not by_row)
    return sorted(tilings, key=lambda tiling: _cost(kernel, tiling))


def visits_once(step: Step, tiling: Tiling) -> bool:
    """Whether the convolution computes no output twice."""
    kernel = step.microkernel
    assert kernel
    if step.follower or isinstance(kernel, WinogradDot):
        return False
    height, width = kernel.grid
    return not (height % tiling.rows or width % tiling.columns or kernel.blocks % tiling.blocks)


def _fitting(kernel: Microkernel) -> Iterator[Tiling]:
    height, width = kernel.grid
    for blocks in range(
        1, min(kernel.blocks, kernel.most_blocks if kernel.shares_inputs else 1) + 1
    ):
        registers = blocks * kernel.pieces
        free = kernel.target.registers - kernel.spare_registers - registers * kernel.steps_at_once
        # For ARM, LLVM loads every pixel's input before it uses the first.
        per_pixel = registers * kernel.sums_per_cell + (not kernel.target.is_x86)
        pixels = max(blocks == 1, free // per_pixel)
        for rows in range(1, min(height, pixels) + 1):
            for columns in range(1, min(width, pixels // rows) + 1):
                yield Tiling(rows, columns, blocks)


def _cost(kernel: Microkernel, tiling: Tiling) -> float:
    pixels, registers = tiling.rows * tiling.columns, tiling.blocks * kernel.pieces
    weight_bytes = tiling.blocks * kernel.weights.block_bytes
    # Weights that have left the nearest caches cost more to load than inputs do.
    weight_load = kernel.weight_load_cost * (
        1 + (weight_bytes > NEAREST_CACHE) + 4 * (weight_bytes > CACHED_WEIGHTS)
    )
    loads = pixels * kernel.input_load_cost + registers * weight_load + LOAD_COST * 2
    loads *= 1 if kernel.target.is_x86 else ARM_LOAD_FACTOR
    work = max(
        pixels * registers * kernel.instructions, pixels + registers, kernel.latency * VECTOR_UNITS
    )
    rows, columns, groups = tiling.counts(kernel)
    return rows * columns * groups * (work + loads) * _visited_share(kernel, tiling)


def _visited_share(kernel: Microkernel, tiling: Tiling) -> float:
    if not (kernel.skips_padded_rows and tiling.rows == 1):
        return 1 + tiling.rows * 1e-3
    height = kernel.node.input.type.shape[0]
    taps = [tap for span in kernel.conv.window.positions(0, height) for tap in span]
    return sum(0 <= tap < height for tap in taps) / len(taps)
