"""Inner loops that read a row of the window as one run of values.

Three channels fill only three quarters of a step of four, and one channel a quarter. With no gaps
between pixels, a step carries on into the next pixel instead.
"""

from dataclasses import replace
from functools import cached_property

from qcompile.codegen.layout import Encoding
from qcompile.codegen.microkernels.dots import ByteDot, Dot, PairedByteDot, PairedShortDot
from qcompile.codegen.operands import Weights
from qcompile.ir import ops
from qcompile.ir.window import Padding


class _JoiningColumns(Dot):
    columns = 1

    def applies(self) -> bool:
        source, conv = self.node.input, self.conv
        # Only an epilogue that holds a whole pixel can store it without a gap.
        is_one_block = isinstance(source.op, ops.Elementwise) and source.type.channels < 4
        return is_one_block and conv.groups == conv.window.dilation[1] == 1 and super().applies()

    @property
    def encoding(self) -> Encoding:
        return replace(super().encoding, gapless=True)

    @property
    def steps(self) -> int:
        return -(-self.conv.window.size[1] * self.node.input.type.channels // self.unit)

    @property
    def halo(self) -> Padding:
        """With room for the end of the last step, whose weights are zero."""
        rows, (before, after) = super().halo
        spanned = -(-self.steps * self.unit // self.node.input.type.channels)
        return rows, (before, after + spanned - self.conv.window.size[1])

    @cached_property
    def weights(self) -> Weights:
        codebook = self.conv.codebook
        by_row = codebook.indices.reshape(*codebook.shape[:2], 1, -1)
        return replace(super().weights, stored=replace(codebook, indices=by_row))


class JoinedByteDot(_JoiningColumns, ByteDot):
    pass


class JoinedPairedByteDot(_JoiningColumns, PairedByteDot):
    pass


class JoinedPairedShortDot(_JoiningColumns, PairedShortDot):
    pass


JOINED = (JoinedByteDot, JoinedPairedByteDot, JoinedPairedShortDot)
