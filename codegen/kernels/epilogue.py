"""Takes a step's results from registers, through its elementwise ops, to their stores."""

from collections.abc import Sequence

import numpy as np

from qcompile.codegen.kernels.conversions import saturated
from qcompile.codegen.kernels.lanes import Lanes
from qcompile.codegen.kernels.registry import elementwise_kernel
from qcompile.codegen.microkernels import Result
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import Buffer
from qcompile.codegen.tir import (
    Builder,
    Expr,
    cast,
    intrinsic,
    is_next,
    join,
    like,
    maximum,
    minimum,
    ramp,
    reinterpret,
    select,
    splat,
    take,
)
from qcompile.ir import Bits, Node, ops

NARROWED_TOGETHER = 4  # vectors of int32, which make one of bytes


def finish(k: Builder, step: Step, results: Sequence[Result], pixels: int = 1) -> None:
    """Apply the step's epilogue to values of its first node, and store what other steps read.

    A value is None where that node is elementwise itself. It may hold several whole `pixels`, as
    they lie in the step's only buffer.
    """
    for first in range(0, len(results), NARROWED_TOGETHER):
        group = results[first : first + NARROWED_TOGETHER]
        places = [Lanes(k, step, y, x, block, pixels) for y, x, block, _ in group]
        values = [_compute(lanes, r.value) for lanes, r in zip(places, group, strict=True)]
        for buffer in step.writes:
            _store(buffer, places, [each[buffer.node] for each in values])


def _compute(lanes: Lanes, head: Expr | None) -> dict[Node, Expr]:
    k, step = lanes.k, lanes.step
    values = {} if head is None else {step.head: k.let(head)}
    for node in [node for node in step.epilogue if node not in values]:
        for source in node.inputs:
            if source not in values:
                values[source] = k.let(lanes.load(step.reads[source]))
        kernel = elementwise_kernel.function_for(node.op)
        result = kernel(lanes, node.op, node, *(values[source] for source in node.inputs))
        values[node] = result if isinstance(result, list) else k.let(result)
    return values


def _store(buffer: Buffer, places: list[Lanes], values: list[Expr]) -> None:
    if isinstance(buffer.node.type.element, Bits):
        for lanes, masks in zip(places, values, strict=True):
            _store_bits(buffer, lanes, masks)
        return
    layout, width = buffer.layout, places[0].width
    memory = places[0].k.memory(buffer, layout.encoding.dtype)
    starts = [layout.offset(lanes.y, lanes.x) + lanes.block * width for lanes in places]
    stored = min(width, layout.pitch * places[0].pixels)
    if layout.itemsize == 4:
        for start, value in zip(starts, values, strict=True):
            memory.store(start, take(value, 0, stored))
        return
    together, first = places[0].k.let(_narrowed(buffer, places, values)), 0
    while first < len(places):
        # Neighbours in memory are stored at once, where they make an aligned part of the vector.
        count = next(
            count
            for count in (4, 2, 1)
            if first % count == 0 and _are_neighbours(starts[first:], count, width, stored)
        )
        memory.store(starts[first], take(together, first * width, count * stored))
        first += count


def _are_neighbours(starts: list[Expr], count: int, width: int, stored: int) -> bool:
    if count > 1 and (len(starts) < count or stored < width):
        return False
    return all(is_next(starts[0], starts[n], n * width) for n in range(1, count))


def _narrowed(buffer: Buffer, places: list[Lanes], values: list[Expr]) -> Expr:
    """Integers or codes as the buffer holds them, all in one vector."""
    k, isa, node = places[0].k, places[0].step.isa, buffer.node
    dtype, zero = buffer.layout.encoding.dtype, buffer.layout.encoding.zero
    source = node.input if isinstance(node.op, ops.Decode) else node
    op = source.op
    if source in places[0].unclamped and isinstance(op, ops.Round):
        natural = dtype if dtype == "int16" else "uint8" if op.lo >= 0 else "int8"
        limits = np.iinfo(natural)
        if limits.min <= op.lo and op.hi <= limits.max:
            x = k.let(saturated(k, isa, [lanes.unclamped[source] for lanes in places], natural))
            x = maximum(x, like(x, op.lo)) if op.lo > limits.min else x
            x = minimum(x, like(x, op.hi)) if op.hi < limits.max else x
            shift = np.array(-op.lo if source is node else zero).astype(natural)
            return reinterpret(x + like(x, int(shift)), dtype)
    return saturated(k, isa, [k.let(value + zero) for value in values], dtype)


def _store_bits(buffer: Buffer, lanes: Lanes, masks: list[Expr]) -> None:
    """A block's mask is stored whole if it is a word or less, and otherwise as two words."""
    layout, width, channels = buffer.layout, lanes.width, buffer.node.type.channels
    bits = min(max(width, 8), 32)
    memory = lanes.k.memory(buffer, f"uint{bits}")
    for plane, mask in enumerate(masks):
        if channels % width:
            mask = mask & (ramp(lanes.block * width, width) < channels)
        if width == 1:
            word = cast(mask, "uint8")
        elif lanes.step.isa.has("mve"):  # LLVM would compare its lanes one by one
            weights = join([splat(1 << n, 1, "int32") for n in range(width)])
            chosen = select(mask, weights, like(weights, 0))
            word = cast(intrinsic("vector.reduce.add", "int32", chosen), f"uint{bits}")
        else:
            clear = [splat(False, width, "bool")] * (bits // width - 1)
            word = reinterpret(join([mask, *clear]), f"uint{bits}")
        pixel = layout.offset(lanes.y, lanes.x) + plane * layout.pitch
        memory.store(pixel * (32 // bits) + lanes.block * max(1, width // 32), word)
