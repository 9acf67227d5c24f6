"""A microkernel: qcompile build --plugin examples/microkernel.py

It runs dense float layers whose weights are exact in bfloat16, and reads half the bytes.
"""

from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels import InnerLoop, Microkernel, Tile, Weights
from qcompile.codegen.tir import cast, like, multiply_add, reinterpret, splat
from qcompile.ir import F32, Window


class HalfWeights(Microkernel):
    family = "bfloat16-weights"

    def applies(self) -> bool:
        conv = self.conv
        is_dense = conv.window == Window() and conv.groups == 1 and self.node.type.element == F32
        return is_dense and not (self.weight_bits() & 0xFFFF).any()

    def weight_bits(self) -> np.ndarray:
        """As [input, output]."""
        return self.conv.values[:, 0, 0].T.astype(np.float32).view(np.uint32)

    @cached_property
    def inner_loop(self) -> InnerLoop:
        """The cost model picks this kernel wherever these figures make it the fastest."""
        return InnerLoop(
            slices=self.conv.fan_in,
            block_bytes=2 * self.conv.fan_in * self.width,
            weight_others=2,  # to widen and shift
            registers_per_block=self.width // self.isa.lanes,
        )

    def pack(self) -> Weights:
        """As [block, input, lane]."""
        halves = self.by_block((self.weight_bits() >> 16).astype(np.uint16))
        return Weights(halves.reshape(-1, self.blocks, self.width).swapaxes(0, 1).copy())

    def compute(self, tile: Tile) -> None:
        k, width, inputs = tile.k, self.width, self.conv.fan_in
        source, packed = k.memory(tile.source, "float32"), k.memory(self.weights, "uint16")
        sums = [[k.variable(splat(0, width, "float32")) for _ in tile.blocks] for _ in tile.pixels]
        with k.loop(inputs) as channel:
            weights = []
            for block in tile.blocks:
                bits = cast(packed.load((block * inputs + channel) * width, width), "uint32")
                weights.append(k.let(reinterpret(bits << like(bits, 16), "float32")))
            for (y, x), totals in zip(tile.pixels, sums, strict=True):
                value = splat(source.load(tile.source.layout.offset(y, x) + channel), width)
                for total, weight in zip(totals, weights, strict=True):
                    total.value = multiply_add(value, weight, total.value)
        tile.finish_all([[total.value for total in totals] for totals in sums])
