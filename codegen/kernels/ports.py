"""The kernels that read the caller's inputs, which are channels first."""

from dataclasses import replace

import numpy as np

from qcompile.codegen.kernels.epilogue import finish
from qcompile.codegen.kernels.registry import row_kernel
from qcompile.codegen.microkernels import Result
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import BadInputFlag
from qcompile.codegen.tir import (
    Builder,
    Expr,
    Memory,
    cast,
    interleave,
    intrinsic,
    join,
    lanes_of,
    like,
    maximum,
    minimum,
    narrowest,
    reinterpret,
    splat,
    tile_start,
)
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Bits, Node, ops

RUN, MOST_RUN_PITCH = 16, 4
_EXPONENT_MASK = 0x7F800000  # a NaN or an infinity has all these bits


class _FiniteCheck:
    """Watches the floats that a kernel loads. Create it before the loops, and report after them."""

    def __init__(self, k: Builder, lanes: int) -> None:
        self._k, self._largest = k, k.variable(splat(0, lanes, "int32"))

    def watch(self, value: Expr) -> Expr:
        value = self._k.let(value)
        bits = reinterpret(value, "int32")
        self._largest.value = maximum(self._largest.value, bits & like(bits, _EXPONENT_MASK))
        return value

    def report(self, flag: BadInputFlag) -> None:
        largest = self._largest.value
        if lanes_of(largest) > 1:
            largest = intrinsic("vector.reduce.smax", "int32", largest)
        with self._k.when(largest >= _EXPONENT_MASK):
            self._k.memory(flag, "int32").store(0, splat(1, 1, "int32"))


@row_kernel(ops.Input)
def ingest(k: Builder, step: Step, op: ops.Input, y: Expr) -> None:
    """Reads a row of one of the caller's inputs, and never past its end."""
    assert step.port
    if step.pixel_values is not None:
        _ingest_pixels(k, step, step.pixel_values, y)
        return
    takes_runs = _takes_runs(step)
    check = _FiniteCheck(k, RUN if takes_runs else step.width)
    read = _ingest_runs if takes_runs else _ingest_blocks
    read(k, step, k.memory(step.port, "float32"), y, check)
    check.report(BadInputFlag(step.port.index))


def _ingest_blocks(k: Builder, step: Step, source: Memory, y: Expr, check: _FiniteCheck) -> None:
    tensor, width = step.head.type, step.head.type.shape[1]
    with k.loop(width) as x, k.loop(step.blocks) as block:
        first = block * step.width
        if tensor.pixels == 1 and tensor.channels % step.width == 0:
            value = source.load(first, step.width)
        else:
            channels = (minimum(first + lane, tensor.channels - 1) for lane in range(step.width))
            value = join([source.load(c * tensor.pixels + y * width + x) for c in channels])
        finish(k, step, [Result(y, x, block, check.watch(value))])


def _takes_runs(step: Step) -> bool:
    if step.reads or len(step.writes) > 1 or isinstance(step.writes[0].node.type.element, Bits):
        return False
    is_wide = step.head.type.shape[1] >= RUN
    return is_wide and step.writes[0].layout.pitch <= MOST_RUN_PITCH and not step.isa.for_size


def _ingest_runs(k: Builder, step: Step, source: Memory, y: Expr, check: _FiniteCheck) -> None:
    """An image's few channels would leave a vector mostly empty, so it holds a run of pixels."""
    (height, width, channels), pitch = step.head.type.shape, step.writes[0].layout.pitch
    with k.loop(ceil_div(width, RUN)) as run:
        x = k.let(tile_start(run, RUN, width))
        planes = [
            check.watch(source.load((c * height + y) * width + x, RUN)) for c in range(channels)
        ]
        finish(
            k, step, [Result(y, x, 0, interleave(planes + planes[-1:] * (pitch - channels)))], RUN
        )


def _ingest_pixels(k: Builder, step: Step, values: Array, y: Expr) -> None:
    """Reads pixels in bytes instead. A byte stands for `values[channel, byte]`."""
    assert step.port
    (_, width, channels), source = step.head.type.shape, k.memory(step.port, "uint8")
    # A byte has few values, so the table holds as much of the epilogue as it can.
    nodes, values = step.nodes, values.reshape(channels, 256).T
    while len(nodes) > 1 and _can_tabulate(step, nodes):
        nodes, values = nodes[1:], nodes[1].op.evaluate(nodes[1], values)
    is_float = values.dtype == np.float32
    table = k.table(values if is_float else narrowest(values.astype(np.int32)))
    with k.loop(width) as x:
        pixel = (y * width + x) * channels
        places = (cast(source.load(pixel + c), "int32") * channels + c for c in range(channels))
        lanes = [k.let(cast(table.load(at), "float32" if is_float else "int32")) for at in places]
        value = join(lanes + lanes[-1:] * (step.width - channels))
        finish(k, replace(step, nodes=nodes), [Result(y, x, 0, value)])


def _can_tabulate(step: Step, nodes: list[Node]) -> bool:
    """True if the second node is an exact function of the first, which nothing else needs."""
    first, second, *rest = nodes
    needed = {*(buffer.node for buffer in step.writes), *(x for node in rest for x in node.inputs)}
    is_plain = second.op.is_exact and not isinstance(second.type.element, Bits)
    return is_plain and second.inputs == (first,) and first not in needed
