"""Rows that are made when they are first needed, and kept in a ring for as long as they may be."""

from collections.abc import Callable

import numpy as np

from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import Buffer
from qcompile.codegen.tir import Builder, Expr, maximum, splat, tile_start
from qcompile.common.integers import ceil_div
from qcompile.ir import Array

FILL_BYTES = 64
_NOWHERE = 2**30

BandMaker = Callable[[Expr], None]


class RowRing:
    """Knows which rows a ring holds. Create it before the loops that use it.

    `starts` and `stops` list the rows of each request that may come, and `ends` how far the ring is
    written by then. `make` writes one of `bands` bands of `height` rows.

    Requests may come in any order, though going back costs work.
    """

    def __init__(
        self,
        k: Builder,
        starts: Array,
        stops: Array,
        ends: Array,
        capacity: int,
        make: BandMaker,
        bands: int,
        height: int = 1,
    ) -> None:
        self._k, self._capacity, self._make = k, capacity, make
        self._starts, self._ends = starts, ends
        self._first_bands = np.clip(starts // height, 0, bands - 1)
        self._last_bands = np.clip((stops - 1) // height, 0, bands - 1)
        self._low, self._high, self._next_band = (
            k.variable(splat(_NOWHERE, 1, "int32")) for _ in range(3)
        )

    def request(self, number: Expr) -> None:
        k = self._k
        start, first = k.look_up(self._starts, number), k.look_up(self._first_bands, number)
        stop, end = k.look_up(self._last_bands + 1, number), k.look_up(self._ends, number)
        oldest = maximum(self._low.value, self._high.value - self._capacity)
        with k.when((oldest > start) | (self._next_band.value < first)):
            zero = splat(0, 1, "int32")
            self._low.value = self._high.value = zero + start
            self._next_band.value = zero + first
        begin = k.let(self._next_band.value)
        with k.loop(stop - begin, begin) as band:
            self._make(band)
        self._next_band.value = maximum(begin, stop)
        self._high.value = maximum(self._high.value, end)


def feed(k: Builder, step: Step, make_band: BandMaker) -> BandMaker:
    """A function that has the step's producer make the rows that one of the step's bands reads."""
    assert step.producer
    (buffer,), (starts, stops) = step.producer.writes, step.input_rows()
    layout, producer = buffer.layout, step.producer
    bands, height = producer.band_count, producer.band_height
    ring = RowRing(
        k, starts, stops, step.rows_made(producer), layout.ring, make_band, bands, height
    )
    if any(layout.halo[1]) or buffer.has_unwritten_bits:
        with k.loop(layout.ring) as row:
            _clear_row(k, buffer, row)

    def request(band: Expr) -> None:
        ring.request(band)
        # The halo's rows share the ring's slots with real ones, so they are cleared each time.
        for first, stop in (
            (starts, np.minimum(stops, 0)),
            (np.maximum(starts, layout.height), stops),
        ):
            if (stop > first).any():
                with k.loop(
                    k.look_up(np.maximum(stop - first, 0), band), k.look_up(first, band)
                ) as row:
                    _clear_row(k, buffer, row)

    return request


def _clear_row(k: Builder, buffer: Buffer, row: Expr) -> None:
    layout = buffer.layout
    lanes = min(FILL_BYTES // layout.itemsize, layout.row_stride)
    memory = k.memory(buffer, layout.encoding.dtype).at(
        k.let(layout.offset(row, -layout.halo[1][0]))
    )
    with k.loop(ceil_div(layout.row_stride, lanes)) as part:
        zeros = splat(layout.encoding.zero, lanes, layout.encoding.dtype)
        memory.store(tile_start(part, lanes, layout.row_stride), zeros)
