"""One vector of a step's outputs: where it lies, and the constants and inputs that belong to it.

Floats are float32 lanes, integers and codes are int32 lanes, and bits are a mask for each plane.
"""

from dataclasses import dataclass, field

import numpy as np

from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import Buffer
from qcompile.codegen.tir import Builder, Expr, cast, narrowest, splat
from qcompile.ir import Array, Node


def widened(stored: Expr, buffer: Buffer) -> Expr:
    return stored if buffer.layout.encoding.dtype == "float32" else cast(stored, "int32")


@dataclass(frozen=True)
class Lanes:
    """One block of one pixel; or several whole `pixels`, as they lie in the step's only buffer."""

    k: Builder
    step: Step
    y: Expr
    x: Expr
    block: Expr
    pixels: int = 1
    unclamped: dict[Node, Expr] = field(default_factory=dict)
    """Each rounded value before it is held to its range, which a narrowing store does for free."""

    @property
    def width(self) -> int:
        step = self.step
        return step.width if self.pixels == 1 else self.pixels * step.writes[0].layout.pitch

    def load(self, buffer: Buffer) -> Expr:
        """An axis of length one is broadcast."""
        layout = buffer.layout
        # One pointer for one place, since a kernel's pointers promise not to alias.
        memory = self.k.memory(self.step.overwrites.get(buffer, buffer), layout.encoding.dtype)
        pixel = layout.offset(self.y if layout.height > 1 else 0, self.x if layout.width > 1 else 0)
        if buffer.node.type.channels == 1:
            return widened(splat(memory.load(pixel), self.width), buffer)
        return widened(memory.load(pixel + self.block * self.width, self.width), buffer)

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
        padded = np.zeros(
            (len(table), len(values) + -len(values) % (self.width // self.pixels)), table.dtype
        )
        padded[:, : len(values)] = table
        table = np.tile(padded, self.pixels)
        at = column * table.shape[1] + self.block * self.width
        return cast(self.k.table(table).load(at, self.width), dtype)
