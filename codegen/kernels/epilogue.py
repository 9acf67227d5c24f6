"""Elementwise ops on one block of one pixel, from a register to its stores.

Floats are float32 lanes, integers and codes are int32 lanes, and bits are a mask for each plane.
"""

from dataclasses import dataclass

import numpy as np

from qcompile.codegen.kernels.functions import clip, sigmoid
from qcompile.codegen.layout import Encoding
from qcompile.codegen.operands import Buffer
from qcompile.codegen.steps import Step
from qcompile.codegen.tir import (
    Builder,
    Expr,
    cast,
    dtype_of,
    intrinsic,
    join,
    like,
    narrowest,
    ramp,
    reinterpret,
    select,
    splat,
    take,
)
from qcompile.errors import QCompileError
from qcompile.ir import Array, Bits, Node, ops

ROUNDER = 1.5 * 2**23
"""Adding it leaves a float's nearest integer, ties to even, in the low bits."""


def finish(
    k: Builder, step: Step, y: Expr, x: Expr, block: Expr, head: Expr | None, pixels: int = 1
) -> None:
    """Apply the step's epilogue to `head`, its first node's value, and store what is needed.

    `head` may hold several whole `pixels` as they lie in the step's only buffer.
    """
    lanes = _Lanes(k, step, y, x, block, pixels)
    values = {} if head is None else {step.head: k.let(head)}
    for node in step.epilogue:
        for source in node.inputs:
            if source not in values:
                values[source] = k.let(lanes.load(step.reads[source]))
        result = lanes.compute(node, *(values[source] for source in node.inputs))
        values[node] = result if isinstance(result, list) else k.let(result)
    for buffer in step.writes:
        lanes.store(buffer, values[buffer.node])


def widened(stored: Expr, buffer: Buffer) -> Expr:
    return stored if buffer.layout.encoding.dtype == "float32" else cast(stored, "int32")


@dataclass(frozen=True)
class _Lanes:
    k: Builder
    step: Step
    y: Expr
    x: Expr
    block: Expr
    pixels: int

    @property
    def width(self) -> int:
        return (
            self.step.width if self.pixels == 1 else self.pixels * self.step.writes[0].layout.pitch
        )

    def load(self, buffer: Buffer) -> Expr:
        """An axis of length one is broadcast."""
        layout = buffer.layout
        # One pointer for one place, since a kernel's pointers promise not to alias.
        memory = self.k.memory(self.step.overwrites.get(buffer, buffer), layout.encoding.dtype)
        pixel = layout.offset(self.y if layout.height > 1 else 0, self.x if layout.width > 1 else 0)
        if buffer.node.type.channels == 1:
            return widened(splat(memory.load(pixel), self.width), buffer)
        return widened(memory.load(pixel + self.block * self.width, self.width), buffer)

    def store(self, buffer: Buffer, value: Expr) -> None:
        layout, dtype = buffer.layout, buffer.layout.encoding.dtype
        pixel = layout.offset(self.y, self.x)
        if not isinstance(buffer.node.type.element, Bits):
            stored = cast(value + layout.encoding.zero if layout.encoding.zero else value, dtype)
            if layout.pitch * self.pixels < self.width:
                stored = take(stored, 0, layout.pitch)
            self.k.memory(buffer, dtype).store(pixel + self.block * self.width, stored)
            return
        # A block's mask is stored whole if it is a word or less, and otherwise as two words.
        bits = min(max(self.width, 8), 32)
        memory = self.k.memory(buffer, f"uint{bits}")
        for plane, mask in enumerate(value):
            at = (pixel + plane * layout.pitch) * (32 // bits) + self.block * max(
                1, self.width // 32
            )
            memory.store(at, self._as_integer(mask, bits))

    def _as_integer(self, mask: Expr, bits: int) -> Expr:
        channels = self.step.head.type.channels
        if channels % self.width:
            mask = mask & (ramp(self.block * self.width, self.width) < channels)
        if self.width == 1:
            return cast(mask, "uint8")
        clear = [splat(False, self.width, "bool")] * (bits // self.width - 1)
        return reinterpret(join([mask, *clear]), f"uint{bits}")

    def parameter(self, values: Array, column: Expr = 0) -> Expr:
        """This block's entries of `values[1 or channels, columns]`, or of a plain list."""
        table = values.reshape(len(values), -1).T
        integers = table.dtype.kind == "i"
        dtype = "int32" if integers else "float32"
        if (table == table[0, 0]).all():
            return splat(table[0, 0].item(), self.width, dtype)
        table = narrowest(table) if integers else table
        if (table == table[:, :1]).all():
            return splat(cast(self.k.table(table[:, 0]).load(column), dtype), self.width)
        spare = -len(values) % (self.width // self.pixels)
        table = np.tile(np.pad(table, [(0, 0), (0, spare)]), self.pixels)
        at = column * table.shape[1] + self.block * self.width
        return cast(self.k.table(table).load(at, self.width), dtype)

    def compute(self, node: Node, x: Expr, other: Expr = None) -> Expr:
        match op := node.op:
            case ops.Affine():
                x = cast(x, "float32")
                x = x if (op.scale == 1).all() else _product(x, self.parameter(op.scale))
                return x + self.parameter(op.shift) if op.shift.any() else x
            case ops.Add():
                return x + other
            case ops.Multiply():
                return _product(x, other)
            case ops.Clip():
                return clip(self.k, x, op.lo, op.hi)
            case ops.Leaky():
                return select(x < like(x, 0), x * self.parameter(op.slope), x)
            case ops.Sigmoid():
                return sigmoid(self.k, x)
            case ops.Threshold():
                return self._threshold(op, node.input, x)
            case ops.Round():
                x = self.k.let(select(x > like(x, op.lo), x, like(x, op.lo)))
                x = select(x < like(x, op.hi), x, like(x, op.hi))
                zero = int(np.float32(ROUNDER).view(np.int32))
                return reinterpret(x + like(x, ROUNDER), "int32") - (zero + op.lo)
            case ops.Decode():
                return self._decode(np.array(node.input.type.levels), x)
            case ops.Pack():
                return _masks(Bits(node.type.levels), x)
        raise QCompileError(f"there is no kernel for the op {op.name}; lower it to other ops")

    def _threshold(self, op: ops.Threshold, source: Node, x: Expr) -> Expr:
        if (op.sign < 0).any():
            x = self.k.let(select(self.parameter(op.sign) < 0, like(x, 0) - x, x))
        # Short lanes halve the comparisons, which repays narrowing if there are several.
        is_short = Encoding.plain(source.type).dtype == "int16" and narrowest(op.cuts).itemsize < 4
        dtype = "int16" if is_short and op.cuts.shape[1] > 1 else "int32"
        x = self.k.let(cast(x, dtype)) if dtype == "int16" else x
        code = self.k.variable(splat(0, self.width, dtype))
        with self.k.loop(op.cuts.shape[1]) as cut:
            code.value += cast(x >= cast(self.parameter(op.cuts, cut), dtype_of(x)), dtype)
        return cast(code.value, "int32")

    def _decode(self, levels: Array, code: Expr) -> Expr:
        rises = np.diff(levels)
        if (rises == rises[0]).all():
            return code * int(rises[0]) + int(levels[0])
        level = self.k.variable(like(code, int(levels[0])))
        with self.k.loop(len(rises)) as index:
            level.value = select(code > index, self.parameter(levels[None, 1:], index), level.value)
        return level.value


def _masks(bits: Bits, code: Expr) -> list[Expr]:
    """A plane is set from some code on, or else is one of the code's binary digits."""
    return [
        code >= int(plane.argmax())
        if (np.diff(plane) >= 0).all()
        else (code & like(code, 1 << n)) > 0
        for n, plane in enumerate(bits.planes.bits.T)
    ]


def _product(a: Expr, b: Expr) -> Expr:
    """Rounded on its own. Fused with a later sum, it could move a value across a threshold."""
    return intrinsic("arithmetic.fence", str(a.ty), a * b)
