"""Puts a convolution together: its scheduled loops, its input stage and its microkernel."""

from collections.abc import Callable
from functools import partial

import numpy as np

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.rings import BandMaker, RowRing
from qcompile.codegen.microkernels import Tile
from qcompile.codegen.plan.chains import rows_held
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.schedules.standard import streams_weights
from qcompile.codegen.storage.operands import Scratch
from qcompile.codegen.tir import Builder, Expr, Memory, divide, tile_start
from qcompile.common.integers import round_up


class Convolution:
    """Create it outside all loops. `before_band` runs ahead of each band's tiles."""

    def __init__(self, k: Builder, step: Step, before_band: list[BandMaker]) -> None:
        assert step.choice and step.nest and step.operand
        self._k, self._step, self._before_band = k, step, before_band
        self._choice, self._nest, self._source = step.choice, step.nest, step.operand
        self._staged_row = self._add_input_stage()

    def write_all(self) -> None:
        """The whole layer, as tasks for the runtime's threads."""
        nest = self._nest
        # Samples take turns over streamed weights, unless each turn would make the inputs again.
        takes_turns = streams_weights(self._choice) and not self._before_band
        per_turn = nest.tasks_per_group if takes_turns else int(nest.loops[0].extent)
        nest.emit(self._k, self._start_band, self._write_tile, per_turn)

    def write_band(self, band: Expr) -> None:
        """One band, for the layer into which this one is fused."""
        self._start_band(band)
        self._nest.emit(self._k, lambda _: None, lambda _, *at: self._write_tile(band, *at), None)

    def _start_band(self, band: Expr) -> None:
        for prepare in self._before_band:
            prepare(band)

    def _add_input_stage(self) -> Callable[[Expr], Memory]:
        k, stage = self._k, self._choice.kernel.input_stage
        if not stage:
            return _no_stage
        starts, stops = stage.rows_needed(*self._step.grid_rows())
        order, total = self._step.band_order, int(stops.max())
        capacity = rows_held(starts[order], stops[order])
        itemsize = np.dtype(stage.dtype).itemsize
        size = round_up(stage.row_size(self._source), 64 // itemsize)
        memory = k.memory(Scratch(min(capacity, total) * size * itemsize), stage.dtype)

        def staged_row(row: Expr) -> Memory:
            return memory.at((row & (capacity - 1) if capacity < total else row) * size)

        def make(row: Expr) -> None:
            stage.make_row(k, self._source, row, staged_row(row))

        self._before_band.append(RowRing(k, starts, stops, stops, capacity, make, total).request)
        return staged_row

    def _write_tile(self, band: Expr, column: Expr, group: Expr) -> None:
        k, kernel, shape = self._k, self._choice.kernel, self._choice.tile
        turn = None
        if streams_weights(self._choice):
            tiles = self._nest.tiles_per_group
            turn = k.let(divide(band * self._nest.counts[1] + column, tiles)[1]), tiles
        tile = Tile(
            k,
            self._source,
            shape,
            top=k.let(tile_start(band, shape.rows, kernel.grid[0])),
            left=k.let(tile_start(column, shape.columns, kernel.grid[1])),
            first_block=k.let(tile_start(group, shape.blocks, kernel.blocks)),
            finish=partial(finish, k, self._step),
            staged_row=self._staged_row,
            turn=turn,
        )
        kernel.compute(tile)


def _no_stage(row: Expr) -> Memory:
    raise TypeError("this microkernel has no input stage")
