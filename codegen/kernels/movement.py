"""The kernels of the ops that only move values.

Each states where every channel of a pixel lies, and `_Copier` turns that into loads and shuffles.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from qcompile.codegen.kernels.epilogue import NARROWED_TOGETHER, finish
from qcompile.codegen.kernels.lanes import widened
from qcompile.codegen.kernels.pixelwise import each_block
from qcompile.codegen.kernels.registry import row_kernel
from qcompile.codegen.kernels.shuffles import (
    Repeat,
    find_repeats,
    load_lanes,
    power_of_two_within,
    transposed,
)
from qcompile.codegen.microkernels import Result
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.layout import Layout
from qcompile.codegen.storage.operands import Buffer
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    cast,
    divide,
    join,
    lanes_of,
    minimum,
    shuffle,
    splat,
    tile_start,
)
from qcompile.common.integers import ceil_div
from qcompile.ir import F32, Array, ops
from qcompile.ir.ops.rearrangement import Loop

MOST_WRITTEN_OUT = 24
"""Blocks of a pixel, beyond which a loop that loads each lane on its own keeps the code small."""
FILL = -1  # the part that a channel of padding comes from

Strides = Sequence[tuple[int, int]]
"""Nested loops, outermost first: the turns of each, and how far a turn moves in memory."""


@dataclass
class _Copier:
    """Writes pixels whose channels lie at fixed offsets from a place in each of some buffers."""

    k: Builder
    step: Step
    buffers: Sequence[Buffer]
    parts: Array  # for each channel, its buffer's index or FILL
    offsets: Array  # for each channel
    rooms: Sequence[int]  # for each buffer, the offset from which it may not be read
    fill: float = 0

    @classmethod
    def of_pixel(
        cls, k: Builder, step: Step, buffer: Buffer, channels: Array, fill: float = 0
    ) -> "_Copier":
        """From the listed channels of one pixel. Those that it does not have are padding."""
        is_real = (channels >= 0) & (channels < buffer.node.type.channels)
        parts = np.where(is_real, 0, FILL)
        return cls(k, step, [buffer], parts, channels, [buffer.layout.pitch], fill)

    @cached_property
    def _by_block(self) -> tuple[Array, Array]:
        spare = -len(self.offsets) % self.step.width
        parts, offsets = (np.pad(x, (0, spare), "edge") for x in (self.parts, self.offsets))
        return parts.reshape(-1, self.step.width), offsets.reshape(-1, self.step.width)

    @cached_property
    def repeats(self) -> list[Repeat]:
        return list(find_repeats(*self._by_block))

    @property
    def is_regular(self) -> bool:
        return sum(repeat.period for repeat in self.repeats) <= MOST_WRITTEN_OUT

    def copy_pixels(self, y: Expr, columns: range, source_row: Expr) -> None:
        """The result's `columns`, from the first pixels of a row of the buffers."""
        for count, first in self.runs(len(columns)):
            places = [
                [buffer.layout.offset(source_row, first + n) for buffer in self.buffers]
                for n in range(count)
            ]
            self.copy(y, columns.start + first, places)

    def runs(self, pixels: int) -> Iterator[tuple[int, Expr]]:
        """Yields once, inside a loop over runs of pixels: their length, and the first pixel."""
        is_narrow = any(buffer.layout.itemsize < 4 for buffer in self.step.writes)
        count = min(pixels, NARROWED_TOGETHER if is_narrow else 1)
        if pixels:
            with self.k.loop(ceil_div(pixels, count)) as run:
                yield count, self.k.let(tile_start(run, count, pixels))

    def copy(self, y: Expr, left: Expr, places: Sequence[Sequence[Expr]]) -> None:
        """Pixels from `left` on. For each, `places` has where it lies in each buffer."""
        for block, parts, offsets, shift, largest_shift in self._each_block():
            results = []
            for n, pixel in enumerate(places):
                memories = [
                    self._memory(part).at(place + shift) for part, place in enumerate(pixel)
                ]
                value = self._assemble(memories, parts, offsets, largest_shift)
                results.append(Result(y, left + n, block, value))
            finish(self.k, self.step, results)

    def copy_transposed(self, y: Expr, left: Expr, place: Expr, pixels: int) -> None:
        """Pixels that lie one element apart in the only buffer, though their channels do not."""
        for block, _, offsets, shift, _ in self._each_block():
            memory = self._memory(0).at(self.k.let(place + shift))
            lanes = [self.k.let(memory.load(offset, pixels)) for offset in offsets.tolist()]
            values = map(self._widened, transposed(self.k, lanes))
            finish(self.k, self.step, [Result(y, left + n, block, v) for n, v in enumerate(values)])

    def _each_block(self) -> Iterator[tuple[Expr, Array, Array, Expr, int]]:
        """Yields, inside loops that cover all blocks, each block that is written out.

        With its number come its lanes' parts and offsets, how far this turn of the loop shifts
        those offsets, and the most that any turn does.
        """
        parts, offsets = self._by_block
        for repeat in self.repeats:
            largest_shift = max(0, repeat.shift * (repeat.turns - 1))
            with self.k.loop(repeat.turns) as turn:
                for n in range(repeat.first, repeat.first + repeat.period):
                    block = turn * repeat.period + n
                    yield block, parts[n], offsets[n], turn * repeat.shift, largest_shift

    def _assemble(self, memories: list[Memory], parts: Array, offsets: Array, shift: int) -> Expr:
        """One block's vector. `shift` is the furthest that a loop moves `memories`."""
        vectors: list[Expr] = []
        lanes, dtype = np.zeros(len(parts), int), self.buffers[0].layout.encoding.dtype
        for part in np.unique(parts).tolist():
            mine, before = parts == part, sum(map(lanes_of, vectors))
            if part == FILL:
                vectors.append(splat(np.dtype(dtype).type(self.fill).item(), 1, dtype))
                continue
            room, reach = self.rooms[part] - shift, len(parts)
            loaded, places = load_lanes(self.k, memories[part], offsets[mine], reach, room)
            lanes[mine] = [before + places[offset] for offset in offsets[mine].tolist()]
            vectors += loaded
        if len(vectors) == 1 and np.array_equal(lanes, range(lanes_of(vectors[0]))):
            return self._widened(vectors[0])
        # TVM lets no shuffle be wider than its inputs.
        spare = [splat(0, len(lanes), dtype)] * (sum(map(lanes_of, vectors)) < len(lanes))
        return self._widened(shuffle(vectors + spare, lanes))

    def _memory(self, part: int) -> Memory:
        return self.k.memory(self.buffers[part], self.buffers[part].layout.encoding.dtype)

    def _widened(self, x: Expr) -> Expr:
        return x if self.step.head.type.element == F32 else cast(x, "int32")


def _lane_by_lane(k: Builder, step: Step, y: Expr, place: Callable[[Expr, Expr], Expr]) -> None:
    """For a move with no short pattern. `place(x, channel)` says where a value lies."""
    source, (_, width, channels) = step.reads[step.head.input], step.head.type.shape
    memory = k.memory(source, source.layout.encoding.dtype)
    with k.loop(width) as x, k.loop(step.blocks) as block:
        lanes = (k.let(minimum(block * step.width + n, channels - 1)) for n in range(step.width))
        value = join([memory.load(place(x, channel)) for channel in lanes])
        finish(k, step, [Result(y, x, block, widened(value, source))])


@row_kernel(ops.Constant)
def constant(k: Builder, step: Step, op: ops.Constant, y: Expr) -> None:
    _, width, channels = op.values.shape
    table = k.table(np.append(op.values, np.zeros(-channels % step.width)).astype(np.float32))

    def values(x: Expr, blocks: list[Expr]) -> list[Expr]:
        pixel = table.at((y * width + x) * channels)
        return [pixel.load(block * step.width, step.width) for block in blocks]

    each_block(k, step, y, values)


@row_kernel(ops.Take)
def take(k: Builder, step: Step, op: ops.Take, y: Expr) -> None:
    source = step.reads[step.head.input]
    copier, layout = _Copier.of_pixel(k, step, source, op.channels), source.layout
    if copier.is_regular:
        copier.copy_pixels(y, range(layout.width), y)
    else:
        _lane_by_lane(k, step, y, lambda x, c: layout.offset(y, x) + k.look_up(op.channels, c))


@row_kernel(ops.Concat)
def concat(k: Builder, step: Step, op: ops.Concat, y: Expr) -> None:
    buffers, (_, width, channels) = [step.reads[x] for x in step.head.inputs], step.head.type.shape
    sizes = [buffer.node.type.shape[op.axis] for buffer in buffers]
    if op.axis == 2:
        parts, rooms = np.arange(len(sizes)).repeat(sizes), [b.layout.pitch for b in buffers]
        offsets = np.concatenate([np.arange(size) for size in sizes])
        _Copier(k, step, buffers, parts, offsets, rooms).copy_pixels(y, range(width), y)
        return
    for buffer, size, stop in zip(buffers, sizes, np.cumsum(sizes).tolist(), strict=True):
        copier = _Copier.of_pixel(k, step, buffer, np.arange(channels))
        if op.axis == 1:
            copier.copy_pixels(y, range(stop - size, stop), y)
            continue
        with _in_rows(k, step, y, range(stop - size, stop)):
            copier.copy_pixels(y, range(width), y - (stop - size))


@row_kernel(ops.Pad)
def pad(k: Builder, step: Step, op: ops.Pad, y: Expr) -> None:
    source, (height, width, channels) = step.reads[step.head.input], step.head.type.shape
    (top, bottom), (left, right), (front, _) = op.padding
    inside = _Copier.of_pixel(k, step, source, np.arange(channels) - front, op.value)
    outside = _Copier.of_pixel(k, step, source, np.full(channels, FILL), op.value)
    with _in_rows(k, step, y, range(top, height - bottom)):
        outside.copy_pixels(y, range(left), 0)
        inside.copy_pixels(y, range(left, width - right), y - top)
        outside.copy_pixels(y, range(width - right, width), 0)
    for rows in filter(None, [range(top), range(height - bottom, height)]):
        with _in_rows(k, step, y, rows):
            outside.copy_pixels(y, range(width), 0)


def _in_rows(k: Builder, step: Step, y: Expr, rows: range) -> AbstractContextManager[None]:
    if len(rows) == step.head.type.shape[0]:
        return nullcontext()
    return k.when((y >= rows.start) & (y < rows.stop))


@row_kernel(ops.Rearrange)
def rearrange(k: Builder, step: Step, op: ops.Rearrange, y: Expr) -> None:
    source = step.reads[step.head.input]
    layout = source.layout
    rows, columns, channels = (_strides(loops, layout) for loops in op.axes)
    start = layout.offset(*op.start[:2]) + op.start[2]
    furthest = start + sum(max(0, (turns - 1) * stride) for turns, stride in [*rows, *columns])
    offsets = np.asarray(_offset(channels, np.arange(step.head.type.channels), np.divmod))
    room = layout.nbytes // layout.itemsize - furthest
    copier = _Copier(k, step, [source], np.zeros_like(offsets), offsets, [room])
    row = k.let(start + _offset(rows, y))
    if not copier.is_regular:
        _lane_by_lane(k, step, y, lambda x, c: row + _offset(columns, x) + _offset(channels, c))
        return

    *outer, (pixels, stride) = columns
    with k.loop(prod(turns for turns, _ in outer)) as turn:
        left, place = turn * pixels, k.let(row + _offset(outer, turn))
        if stride == 1 and min(pixels, step.width) > 1 and abs(channels[-1][1]) > 1:
            count = power_of_two_within(min(pixels, step.isa.lanes))
            with k.loop(ceil_div(pixels, count)) as run:
                first = k.let(tile_start(run, count, pixels))
                copier.copy_transposed(y, left + first, place + first, count)
            return
        for count, first in copier.runs(pixels):
            copier.copy(y, left + first, [[place + (first + n) * stride] for n in range(count)])


@row_kernel(ops.Reshape)
def reshape(k: Builder, step: Step, op: ops.Reshape, y: Expr) -> None:
    source = step.head.input.type
    numbers = np.arange(prod(source.shape), dtype=np.int32).reshape(1, *source.shape)
    if regular := ops.Rearrange.matching(op.evaluate(step.head, numbers)[0], source.shape):
        rearrange(k, step, regular, y)
        return
    layout, (height, width, _) = step.reads[step.head.input].layout, op.shape

    def place(x: Expr, channel: Expr) -> Expr:
        source_channel, pixel = divide(k.let((channel * height + y) * width + x), source.pixels)
        return layout.offset(*divide(k.let(pixel), layout.width)) + source_channel

    _lane_by_lane(k, step, y, place)


def _strides(loops: Sequence[Loop], layout: Layout) -> Strides:
    """An axis's loops as steps in memory, with those that continue one another joined."""
    joined = [(1, 0)]
    for turns, (down, right, deeper) in loops:
        stride = down * layout.row_stride + right * layout.pixel_stride + deeper
        if joined[-1][0] == 1 or joined[-1][1] == turns * stride:
            joined[-1] = joined[-1][0] * turns, stride
        elif turns > 1:
            joined.append((turns, stride))
    return joined


def _offset(strides: Strides, index: Expr, split: Callable[..., Expr] = divide) -> Expr:
    """Where the loops are at their turn `index`."""
    total = 0
    for turns, stride in reversed(strides[1:]):
        index, turn = split(index, turns)
        total = total + turn * stride
    return total + index * strides[0][1] if strides else 0
