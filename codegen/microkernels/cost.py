"""How a microkernel describes its inner loop, and what a register tile of it costs."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass

from qcompile.codegen.targets import InstructionSet
from qcompile.common.integers import ceil_div, round_up

EPILOGUE_INSTRUCTIONS = 6  # for each register of results
TILE_CYCLES = 12  # to find a tile's addresses, and to enter and leave its loops


@dataclass(frozen=True)
class TileShape:
    """Where a tile does not divide the output, the last one overlaps its neighbour."""

    rows: int
    columns: int
    blocks: int

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    def counts(self, grid: tuple[int, int], blocks: int) -> tuple[int, int, int]:
        """How many such tiles cover a layer along its rows, columns and blocks."""
        height, width = grid
        return (
            ceil_div(height, self.rows),
            ceil_div(width, self.columns),
            ceil_div(blocks, self.blocks),
        )


@dataclass(frozen=True)
class InnerLoop:
    """The work of a microkernel. Instructions are counted for one register of sums."""

    slices: int  # the loop's iterations in one tile
    block_bytes: int  # the weights that one block reads
    multiplies: float = 1  # in each slice
    others: float = 0  # vector instructions in each slice that need no multiplier
    latency: int = 4  # cycles before a sum can be added to again
    pixel_multiplies: float = 0  # in each slice, once for each pixel
    pixel_others: float = 0  # likewise
    pixels_together: int = 1  # that cost as much as one
    weight_others: float = 0  # in each slice, once for each register of weights
    input_loads: float = 1  # for each pixel in each slice, weighted by how much they hinder
    weight_loads: float = 1  # likewise for each register of weights
    finish_instructions: float = EPILOGUE_INSTRUCTIONS  # after the loop
    restart_cycles: float = 0  # in each tile, if the loop is run several times
    stage_cycles: float = 0  # of the input stage, over the whole layer
    registers_per_block: int = 1
    passes: int = 1  # over the window, each of which holds a share of those registers
    weight_registers: float = 1  # that stay occupied for each register of a block
    pixel_registers: int = 1  # for each pixel's inputs
    spare_registers: int = 1
    most_blocks: int = 8
    visited_rows: float | None = None
    """If tiles of one row skip the window's rows in the padding, the share that is left."""

    def skips_rows(self, shape: TileShape) -> bool:
        return self.visited_rows is not None and shape.rows == 1

    def allows(self, shape: TileShape, grid: tuple[int, int], layer_blocks: int) -> bool:
        """Whether the tile gives right results, however slowly."""
        limits = (*grid, min(layer_blocks, self.most_blocks))
        return all(0 < size <= most for size, most in zip(astuple(shape), limits, strict=True))

    def tile_shapes(
        self, isa: InstructionSet, grid: tuple[int, int], layer_blocks: int
    ) -> Iterator[TileShape]:
        """Every tile that fits the registers."""
        for blocks in range(1, min(layer_blocks, self.most_blocks) + 1):
            registers = blocks * ceil_div(self.registers_per_block, self.passes)
            free = isa.registers - self.spare_registers - int(registers * self.weight_registers)
            # For ARM, LLVM loads every pixel's input before it uses the first.
            per_pixel = registers + self.pixel_registers * (not isa.is_x86)
            pixels = max(blocks == 1, free // per_pixel)
            for rows in range(1, min(grid[0], pixels) + 1):
                for columns in range(1, min(grid[1], pixels // rows) + 1):
                    yield TileShape(rows, columns, blocks)

    def tile_cycles(self, isa: InstructionSet, shape: TileShape) -> float:
        core, pixels = isa.core, shape.pixels
        registers = shape.blocks * self.registers_per_block
        sums = pixels * registers
        multiplied = round_up(pixels, self.pixels_together) * registers
        arithmetic = core.cycles(
            multiplied * self.multiplies + pixels * self.pixel_multiplies,
            sums * self.others + pixels * self.pixel_others + registers * self.weight_others,
        )
        # Weights that have left the nearest caches cost more to load than inputs do.
        weight_bytes = shape.blocks * self.block_bytes
        distance = 1 + (2 * weight_bytes > core.first_cache_bytes)
        distance += 4 * (2 * weight_bytes > core.second_cache_bytes)
        loads = pixels * self.input_loads + registers * self.weight_loads * distance + 2
        per_slice = max(arithmetic, (pixels + registers) / core.load_units, self.latency)
        per_slice += loads * core.load_cycles
        # Each row of a tile needs an address of its own.
        per_slice += (shape.rows - 1) * core.load_cycles
        visited = self.visited_rows if self.visited_rows and shape.rows == 1 else 1
        finish = core.cycles(others=sums * self.finish_instructions)
        return self.slices * visited * per_slice + finish + self.restart_cycles + TILE_CYCLES

    def least_cycles(self, isa: InstructionSet, sums: int) -> float:
        """What so many blocks of pixels must cost with any tile."""
        per_sum = isa.core.cycles(self.multiplies, self.others) * self.registers_per_block
        return sums * self.slices * (self.visited_rows or 1) * per_sum + self.stage_cycles
