"""Picks the microkernel and the register tile that the cost model expects to be fastest."""

from dataclasses import dataclass
from functools import cached_property
from math import inf, prod

from qcompile.codegen.microkernels.base import MICROKERNELS, Microkernel
from qcompile.codegen.microkernels.cost import TileShape
from qcompile.codegen.storage.layout import Layout
from qcompile.codegen.targets import InstructionSet, Target
from qcompile.ir import Node
from qcompile.ir.window import NO_PADDING

UNHIDDEN_SHARE = 0.3  # of the shorter of computing and fetching, which mostly overlap
LAST_CACHE_BYTES = 16 << 20
SIZE_TOLERANCE, SIZE_SLACK_BYTES = 1.15, 256  # within which two kernels count as equally small


@dataclass(frozen=True, eq=False)
class Choice:
    """A way to run one convolution."""

    kernel: Microkernel
    tile: TileShape

    @property
    def counts(self) -> tuple[int, int, int]:
        """How many tiles there are along rows, columns and blocks."""
        return self.tile.counts(self.kernel.grid, self.kernel.blocks)

    @property
    def weight_bytes(self) -> int:
        """All that the kernel reads."""
        return self.kernel.blocks * self.kernel.inner_loop.block_bytes

    @property
    def visits_once(self) -> bool:
        """True if no two tiles overlap."""
        (height, width, _), (rows, columns) = self.kernel.node.type.shape, self.kernel.patch
        tile = self.tile
        ragged = height % (tile.rows * rows) or width % (tile.columns * columns)
        return not (ragged or self.kernel.blocks % tile.blocks)

    @cached_property
    def cycles(self) -> float:
        loop, isa = self.kernel.inner_loop, self.kernel.isa
        computing = prod(self.counts) * loop.tile_cycles(isa, self.tile) + loop.stage_cycles
        fetching = self.weight_bytes / isa.core.far_bytes_per_cycle
        cycles = max(computing, fetching) + UNHIDDEN_SHARE * min(computing, fetching)
        # The larger the weights, the more of other layers' they push out of the last cache.
        return cycles + fetching * self.weight_bytes / LAST_CACHE_BYTES


def applicable_kernels(
    node: Node, isa: InstructionSet, exact_zeros: bool = False
) -> list[Microkernel]:
    """With `exact_zeros`, only those under which a window of zeros sums to exactly zero."""
    kernels = (kernel for kind in MICROKERNELS.values() for kernel in kind.variants(node, isa))
    return [k for k in kernels if (k.keeps_zeros_exact or not exact_zeros) and k.applies()]


def choices_for(kernel: Microkernel) -> list[Choice]:
    """The kernel with each tile that fits the registers, fastest first."""
    shapes = kernel.inner_loop.tile_shapes(kernel.isa, kernel.grid, kernel.blocks)
    return sorted((Choice(kernel, shape) for shape in shapes), key=lambda choice: choice.cycles)


def input_bytes(kernel: Microkernel) -> int:
    """Of the layer's input, as the kernel reads it."""
    needed = kernel.input_format
    layout = Layout.of(kernel.node.input.type, needed.encoding, needed.channel_multiple, NO_PADDING)
    return int(layout.nbytes * (kernel.input_stage.growth if kernel.input_stage else 1))


def _smallest(kernels: list[Microkernel]) -> list[Microkernel]:
    """Those that take about the least memory, and that read their weights in place if any does."""
    sizes = {k: k.blocks * k.inner_loop.block_bytes + input_bytes(k) for k in kernels}
    found: list[Microkernel] = []
    for kernel in sorted(kernels, key=sizes.__getitem__):
        if found and sizes[kernel] > sizes[found[0]] * SIZE_TOLERANCE + SIZE_SLACK_BYTES:
            break
        if kernel.weights.made_bytes is None:
            found.append(kernel)
    return found or kernels


def fastest_choice(kernels: list[Microkernel]) -> Choice | None:
    """Where size counts for more than time, the fastest of the smallest."""
    kernels = _smallest(kernels) if kernels and kernels[0].isa.for_size else kernels

    def least_cycles(kernel: Microkernel) -> float:
        return kernel.inner_loop.least_cycles(kernel.isa, prod(kernel.grid) * kernel.blocks)

    best = None
    for kernel in sorted(kernels, key=least_cycles):
        if best and best.cycles <= least_cycles(kernel):
            break
        choice = choices_for(kernel)[0]
        best = choice if not best or choice.cycles < best.cycles else best
    return best


def estimate(node: Node, target: Target) -> float:
    """The cycles of a lowered convolution on its best microkernel; infinity if it has none."""
    choice = fastest_choice(applicable_kernels(node, target.isa))
    return choice.cycles if choice else inf
