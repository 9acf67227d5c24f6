"""A layer's loops over its register tiles, as TVM schedules them.

Before scheduling they are three loops, over rows of tiles, columns of tiles and groups of channel
blocks, round one block called "tile". That block is opaque: its body is a call that stands for the
microkernel, which is written in its place when the scheduled loops are emitted.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, tirx

from qcompile.codegen.tir import Builder, Expr, divide, minimum
from qcompile.errors import QCompileError
from qcompile.ir import Array

BLOCK = "tile"
MOST_IDLE_ITERATIONS = 64  # for each tile, where splits do not divide their loops
MOST_UNROLLED_TILES = 256


class ScheduleError(QCompileError):
    """A schedule cannot be compiled."""


def unscheduled(counts: tuple[int, int, int]) -> s_tir.Schedule:
    """A new schedule over so many tiles along rows, columns and channels."""
    names = ("rows", "columns", "channels")
    loops = [tirx.Var(name, "int32") for name in names]
    axes = [
        tirx.IterVar(ir.Range(0, count), tirx.Var(f"tile_{name}", "int32"), tirx.IterVar.DataPar)
        for name, count in zip(names, counts, strict=True)
    ]
    tiles = tirx.decl_buffer(counts, "uint8", "tiles", layout=None)
    written = tirx.BufferRegion(tiles, [ir.Range.from_min_extent(axis.var, 1) for axis in axes])
    call = tirx.Evaluate(tirx.call_extern("void", "microkernel", *(axis.var for axis in axes)))
    body = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, [], [written], BLOCK, call))
    for loop, count in reversed(list(zip(loops, counts, strict=True))):
        body = tirx.For(loop, 0, count, tirx.ForKind.SERIAL, body)
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return s_tir.Schedule(tirx.PrimFunc([tiles], root).with_attr("s_tir", True))


@dataclass(frozen=True, eq=False)
class Nest:
    """Scheduled loops that are known to visit every tile exactly once."""

    schedule: s_tir.Schedule
    counts: tuple[int, int, int]
    loops: list[Any]
    block: Any
    visits: Array  # [tiles, 4]: the outermost loop's index, and the row, column and channel group
    row_depth: int  # how many of the loops settle the row

    @classmethod
    def of(cls, schedule: s_tir.Schedule, counts: tuple[int, int, int]) -> Nest:
        """Raises `ScheduleError` unless the schedule has only rearranged the loops."""
        loops, block = _perfect_nest(schedule, counts)
        extents = [int(loop.extent) for loop in loops]
        if prod(extents) > MOST_IDLE_ITERATIONS * prod(counts) + 4096:
            raise ScheduleError("its splits are far larger than the loops that they split")
        unrolled = (int(loop.extent) for loop in loops[1:] if loop.kind == tirx.ForKind.UNROLLED)
        if prod(unrolled) > MOST_UNROLLED_TILES:
            raise ScheduleError(f"it unrolls more than {MOST_UNROLLED_TILES} tiles")

        grids = np.indices(extents, sparse=True)
        indices = dict(zip((loop.loop_var for loop in loops), grids, strict=True))
        row, *others = (np.asarray(_evaluate(value, indices)) for value in block.iter_values)
        is_run = np.broadcast_to(_evaluate(block.predicate, indices), extents).astype(bool)
        visits = np.stack(
            [np.broadcast_to(x, extents)[is_run] for x in (grids[0], row, *others)], 1
        )
        tiles = visits[:, 1:]
        if ((tiles < 0) | (tiles >= counts)).any():
            raise ScheduleError("it runs past the last tile")
        times = np.bincount(np.ravel_multi_index(tuple(tiles.T), counts), minlength=prod(counts))
        if (times != 1).any():
            left_out, repeated = np.count_nonzero(times == 0), np.count_nonzero(times > 1)
            raise ScheduleError(f"it leaves out {left_out} tiles, and repeats {repeated}")
        row_depth = max((axis + 1 for axis, size in enumerate(row.shape) if size > 1), default=0)
        return cls(schedule, counts, loops, block, visits, row_depth)

    @property
    def tiles_per_group(self) -> int:
        """How many tiles run before the first group of channels gives way to another."""
        groups = self.visits[:, 3]
        return int(np.append(groups != groups[0], True).argmax())

    @property
    def tasks_per_group(self) -> int:
        """Likewise for iterations of the outermost loop; all of them, if groups change within."""
        tasks, tiles = np.append(self.visits[:, 0], -1), self.tiles_per_group
        is_whole = tasks[tiles - 1] != tasks[tiles]
        return int(tasks[tiles - 1]) + 1 if is_whole else int(self.loops[0].extent)

    def emit(
        self,
        k: Builder,
        start_row: Callable[[Expr], None],
        tile: Callable[[Expr, Expr, Expr], None],
        tasks_per_turn: int | None,
    ) -> None:
        """Write the loops, with `start_row` as far out as the row is known, and `tile` innermost.

        Threads share the outermost loop, unless `tasks_per_turn` is None.
        """
        indices = {loop.loop_var: 0 for loop in self.loops}
        with ExitStack() as stack:
            for depth, loop in enumerate(self.loops, 1):
                extent, unroll = int(loop.extent), loop.kind == tirx.ForKind.UNROLLED
                is_shared = depth == 1 and tasks_per_turn is not None
                scope = k.tasks(extent, tasks_per_turn) if is_shared else k.loop(extent, 0, unroll)
                index = stack.enter_context(scope)
                indices[loop.loop_var] = index if extent > 1 else 0
                if depth == max(self.row_depth, 1):
                    row = k.let(_evaluate(self.block.iter_values[0], indices))
                    start_row(minimum(row, self.counts[0] - 1))  # a ragged split may pass the end
            if len(self.visits) < prod(int(loop.extent) for loop in self.loops):
                stack.enter_context(k.when(_evaluate(self.block.predicate, indices)))
            tile(row, *(k.let(_evaluate(value, indices)) for value in self.block.iter_values[1:]))


def _perfect_nest(schedule: s_tir.Schedule, counts: tuple[int, int, int]) -> tuple[list[Any], Any]:
    root = schedule.mod["main"].body.block
    loops: list[Any] = []
    statement = root.body
    while isinstance(statement, tirx.For):
        allowed = [tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED] + [tirx.ForKind.PARALLEL] * (
            not loops
        )
        if statement.kind not in allowed:
            kind = tirx.ForKind(statement.kind).name.lower()
            raise ScheduleError(
                f"it makes the loop {statement.loop_var} {kind}. "
                "The microkernel does its own vectors, and threads share the outermost loop alone"
            )
        loops.append(statement)
        statement = statement.body
    original = unscheduled(counts).mod["main"].body.block.body.body.body.body.block
    is_block = loops and isinstance(statement, s_tir.SBlockRealize) and not root.alloc_buffers
    if not (is_block and tvm_ffi.structural_equal(statement.block, original, map_free_vars=True)):
        raise ScheduleError(
            f'it must leave one loop nest round the unchanged block "{BLOCK}"; '
            "split, fuse, reorder, unroll and parallel do"
        )
    return loops, statement


def _divide(a: Any, b: int) -> tuple[Any, Any]:
    return divmod(a, b) if isinstance(a, np.ndarray) else divide(a, b)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": lambda a, b: _divide(a, b)[0],
    "FloorMod": lambda a, b: _divide(a, b)[1],
    "LT": operator.lt,
    "LE": operator.le,
    "And": operator.and_,
}


def _evaluate(expression: Any, indices: Mapping[Any, Any]) -> Any:
    """An index expression over arrays, to check a schedule, or over variables, to emit it."""
    if isinstance(expression, tirx.IntImm):
        return int(expression)
    if isinstance(expression, tirx.Var):
        return indices[expression]
    if (function := _OPERATORS.get(type(expression).__name__)) is None:
        raise ScheduleError(f"its index {expression} is not one that splits and fusions give")
    return function(_evaluate(expression.a, indices), _evaluate(expression.b, indices))
