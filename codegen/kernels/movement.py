"""Kernels that work element by element, in loops that LLVM vectorises where they are contiguous."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qcompile.codegen.kernels.functions import exponential, logarithm
from qcompile.codegen.kernels.registry import tensor_kernel
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import Buffer
from qcompile.codegen.tir import Builder, Expr, cast, divide, maximum, splat
from qcompile.ir import ops


@contextmanager
def each_pixel(k: Builder, step: Step) -> Iterator[tuple[Expr, Expr]]:
    height, width, _ = step.head.type.shape
    with k.tasks(height) as y, k.loop(width) as x:
        yield y, x


def _read(k: Builder, buffer: Buffer, y: Expr, x: Expr, c: Expr) -> Expr:
    return k.memory(buffer, buffer.layout.encoding.dtype).load(buffer.layout.offset(y, x) + c)


def _write(k: Builder, step: Step, y: Expr, x: Expr, c: Expr, value: Expr) -> None:
    for buffer in step.writes:
        encoding = buffer.layout.encoding
        stored = cast(value, "int32") + encoding.zero if encoding.zero else value
        k.memory(buffer, encoding.dtype).store(
            buffer.layout.offset(y, x) + c, cast(stored, encoding.dtype)
        )


def _copy(k: Builder, step: Step, source: Buffer, corner: list[int]) -> None:
    """The whole of `source`, placed at `corner` of the result."""
    height, width, channels = source.node.type.shape
    with k.loop(height) as y, k.loop(width) as x, k.loop(channels) as c:
        _write(k, step, y + corner[0], x + corner[1], c + corner[2], _read(k, source, y, x, c))


@tensor_kernel(ops.Constant)
def constant(k: Builder, step: Step, op: ops.Constant) -> None:
    _, width, channels = op.values.shape
    table = k.table(op.values.astype(np.float32))
    with each_pixel(k, step) as (y, x), k.loop(channels) as c:
        _write(k, step, y, x, c, table.load((y * width + x) * channels + c))


@tensor_kernel(ops.Reshape)
def reshape(k: Builder, step: Step, op: ops.Reshape) -> None:
    source = step.reads[step.head.input]
    height, width, channels = source.node.type.shape
    with k.tasks(1), k.loop(channels) as c, k.loop(height) as y, k.loop(width) as x:
        channel, pixel = divide((c * height + y) * width + x, step.head.type.pixels)
        _write(k, step, *divide(pixel, op.shape[1]), channel, _read(k, source, y, x, c))


@tensor_kernel(ops.Take)
def take(k: Builder, step: Step, op: ops.Take) -> None:
    source = step.reads[step.head.input]
    with each_pixel(k, step) as (y, x), k.loop(len(op.channels)) as c:
        _write(k, step, y, x, c, _read(k, source, y, x, k.look_up(op.channels, c)))


@tensor_kernel(ops.Concat)
def concat(k: Builder, step: Step, op: ops.Concat) -> None:
    parts = [step.reads[node] for node in step.head.inputs]
    starts = np.cumsum([0, *(part.node.type.shape[op.axis] for part in parts)]).tolist()
    if op.axis != 2:
        with k.tasks(1):
            for part, start in zip(parts, starts, strict=False):
                _copy(k, step, part, [start if axis == op.axis else 0 for axis in range(3)])
        return
    with each_pixel(k, step) as (y, x):
        for part, start in zip(parts, starts, strict=False):
            with k.loop(part.node.type.channels) as c:
                _write(k, step, y, x, c + start, _read(k, part, y, x, c))


@tensor_kernel(ops.Pad)
def pad(k: Builder, step: Step, op: ops.Pad) -> None:
    height, width, channels = step.head.type.shape
    with k.tasks(1):
        with k.loop(height) as y, k.loop(width) as x, k.loop(channels) as c:
            _write(k, step, y, x, c, splat(op.value, 1, "float32"))
        _copy(k, step, step.reads[step.head.input], [before for before, _ in op.padding])


@tensor_kernel(ops.Softmax)
def softmax(k: Builder, step: Step, op: ops.Softmax) -> None:
    source, channels = step.reads[step.head.input], step.head.type.channels
    with each_pixel(k, step) as (y, x):
        largest, total = k.variable(_read(k, source, y, x, 0)), k.variable(splat(0, 1, "float32"))
        with k.loop(channels) as c:
            largest.value = maximum(largest.value, _read(k, source, y, x, c))
        with k.loop(channels) as c:
            total.value += exponential(k, _read(k, source, y, x, c) - largest.value)
        norm = k.let(logarithm(k, total.value) if op.log else total.value)
        with k.loop(channels) as c:
            shifted = _read(k, source, y, x, c) - largest.value
            _write(k, step, y, x, c, shifted - norm if op.log else exponential(k, shifted) / norm)
