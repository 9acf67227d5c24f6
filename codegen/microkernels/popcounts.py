"""Inner loops that count differing bits.

Write an input as `low + sum(a[i] * bit[i])`, and twice a weight as `sum(b[j] * (2 * bit[j] - 1))`.
If X[i, j] counts the places where input plane i differs from weight plane j, and T[j] counts the
bits set in weight plane j, the dot product is

    low * sum(weights) + sum(a[i] * b[j] * (T[j] - X[i, j])) / 2

Only X depends on the input. Padding holds clear bits, which read as `low`; leaving the padded taps
out of `sum(weights)` turns them into zeros, so each kind of border has a constant of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qcompile.codegen.microkernels.base import Microkernel, Tile
from qcompile.codegen.operands import WeightForm
from qcompile.codegen.tir import (
    Expr,
    Variable,
    cast,
    divide,
    intrinsic,
    join,
    minimum,
    narrowest,
    piecewise,
    popcount,
    reinterpret,
    splat,
)
from qcompile.ir import Array, Bits
from qcompile.ir.planes import Planes, decompose_centred
from qcompile.ir.types import WORD_BITS

MOST_PASSES = 12
Cells = dict[tuple[int, int], Expr]


@dataclass(frozen=True)
class Reader:
    """Loads the operands of one pair of planes. A position counts loads along the whole window."""

    count: int
    visited: tuple[Expr, Expr]  # how many positions lie in `Tile.rows`, and the first
    inputs: Callable[[Expr], list[Expr]]  # a scalar for each pixel
    weights: Callable[..., list[Expr]]  # a vector for each block


class _Popcount(Microkernel):
    kind = "popcount"
    form: WeightForm = "words"
    unit, latency = WORD_BITS, 2

    def count(self, tile: Tile, read: Reader) -> Cells:
        """Emit the loop over the window, and return each cell's X as 32-bit lanes."""
        raise NotImplementedError

    @property
    def register_types(self) -> tuple[tuple[str, int], ...]:
        return (("uint32", self.width),) * 3

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        return total + popcount(x ^ w)

    def applies(self) -> bool:
        return isinstance(self.node.input.type.element, Bits) and self.passes <= MOST_PASSES

    @cached_property
    def input_planes(self) -> Planes:
        return Bits(self.node.input.type.levels).planes

    @cached_property
    def weight_planes(self) -> Planes:
        return decompose_centred(self.conv.codebook.levels)

    @property
    def passes(self) -> int:
        return len(self.input_planes) * len(self.weight_planes)

    @property
    def masked(self) -> bool:
        """Whether a word can hold inputs outside a lane's group. An extra plane then hides them."""
        outputs, inputs = self.node.type.channels // self.conv.groups, self.conv.weight.shape[3]
        return self.conv.groups > 1 and bool(outputs % self.width or inputs % self.reach)

    @property
    def planes(self) -> int:
        return len(self.weight_planes) + self.masked

    @property
    def table(self) -> Array:
        count = len(self.weight_planes)
        return (self.weight_planes.bits @ (1 << np.arange(count)) + (self.masked << count))[None]

    @cached_property
    def products(self) -> Array:
        """a[i] * b[j] as [pair, 1 or outputs]."""
        a, b = self.input_planes.weights[0], self.weight_planes.weights.T
        return (a[:, None, None] * b).reshape(self.passes, -1)

    def borders(self, skipping: bool) -> tuple[Array, Array, Array]:
        """Each output row's kind, each column's kind, and twice the constant for each pair.

        With `skipping`, the window's rows that lie in the padding are not counted at all.
        """
        codebook, low = self.conv.codebook, self.node.input.type.levels[0]
        kinds, inside = [], []
        for axis, length in enumerate(self.node.input.type.shape[:2]):
            taps = np.array(self.conv.window.positions(axis, length))
            valid = (taps >= 0) & (taps < length) | (low == 0 and not (skipping and axis == 0))
            distinct, kind = np.unique(valid, axis=0, return_inverse=True)
            kinds.append(kind.ravel())
            inside.append(distinct.astype(np.int64))
        tap_sums = codebook.values.sum(axis=3, dtype=np.int64)
        sums = np.einsum("ry,cx,oyx->rco", *inside, tap_sums)
        # Twice a weight is the weighted sum of its planes, so sum(b[j] * T[j]) needs no counting.
        per_row = self.conv.fan_in // self.conv.window.size[0]
        set_bits = tap_sums.sum(2).T + per_row * self.weight_planes.weights.sum(1) // 2
        counted = (inside[0] | (not skipping)) @ set_bits
        return (
            kinds[0],
            kinds[1],
            2 * low * sums + self.input_planes.weights.sum() * counted[:, None],
        )

    def accumulate(self, tile: Tile) -> Cells:
        k = tile.k
        row_kinds, column_kinds, constants = self.borders(tile.skips_rows)
        halve_last = bool((self.products % 2).any() or (constants % 2).any())
        constants, products = (x if halve_last else x // 2 for x in (constants, self.products))

        counted = self._weighted_counts(tile, products)
        table = k.table(narrowest(self.by_channel(constants)))
        results = {}
        for p, b in tile.cells():
            y, x = tile.pixels[p]
            kind = k.look_up(row_kinds * constants.shape[1], y) + k.look_up(column_kinds, x)
            constant = table.load((kind * self.blocks + tile.blocks[b]) * self.width, self.width)
            total = cast(constant, "int32") - counted[p, b]
            results[p, b] = total >> splat(1, self.width, "int32") if halve_last else total
        return results

    def _weighted_counts(self, tile: Tile, products: Array) -> Cells:
        k = tile.k
        totals = {cell: k.variable(splat(0, self.width, "int32")) for cell in tile.cells()}
        with k.loop(self.passes) as pair:
            counts = self.count(tile, self._reader(tile, *divide(pair, len(self.weight_planes))))
            for (p, b), count in counts.items():
                if products.shape[1] == 1:
                    factor = k.look_up(products[:, 0], pair)
                else:
                    at = (pair * self.blocks + tile.blocks[b]) * self.width
                    factors = k.table(narrowest(self.by_channel(products)))
                    factor = cast(factors.load(at, self.width), "int32")
                totals[p, b].value += cast(count, "int32") * factor
        return {cell: total.value for cell, total in totals.items()}

    def _reader(self, tile: Tile, input_plane: Expr, weight_plane: Expr) -> Reader:
        k, layout = tile.k, tile.source.layout
        per_word, steps_per_load = WORD_BITS // self.reach, self.reach // self.unit
        source = k.memory(tile.source, f"uint{self.reach}")
        weights = k.memory(self.weights, "uint32" if self.form == "words" else "int8")
        taps = self.tap_offset(layout, *np.indices(self.conv.window.size)).reshape(-1, 1)
        offsets = (taps * per_word + np.arange(self.steps // steps_per_load)).ravel()
        start = (
            input_plane * layout.pitch * per_word + divide(self.first_step(tile), steps_per_load)[0]
        )

        def inputs(position: Expr) -> list[Expr]:
            self.prefetch(tile, position * steps_per_load, steps_per_load)
            offset = k.let(k.look_up(offsets, position) + start)
            return [source.load(corner * per_word + offset) for corner in tile.corners]

        def load_weights(position: Expr, part: int = 0, plane: Expr = weight_plane) -> list[Expr]:
            step = position * steps_per_load + part
            per_block = len(offsets) * steps_per_load
            at = (((block * per_block + step) * self.planes + plane) for block in tile.blocks)
            return [k.let(weights.load(index * self.width, self.width)) for index in at]

        per_row = len(offsets) // self.conv.window.size[0]
        visited = tile.rows[1] * per_row, tile.rows[0] * per_row
        return Reader(len(offsets), visited, inputs, load_weights)

    def differences(
        self, tile: Tile, read: Reader, position: Expr
    ) -> Iterator[tuple[tuple[int, int], Expr]]:
        """For each cell, a word of input XOR its weights."""
        words, w = read.inputs(position), read.weights(position)
        masks = read.weights(position, plane=self.planes - 1) if self.masked else None
        for p, b in tile.cells():
            difference = splat(words[p], self.width) ^ w[b]
            yield (p, b), difference & masks[b] if masks else difference

    def zeros(self, tile: Tile, dtype: str, lanes: int) -> dict[tuple[int, int], Variable]:
        return {cell: tile.k.variable(splat(0, lanes, dtype)) for cell in tile.cells()}

    @contextmanager
    def chunks(self, tile: Tile, read: Reader, most: int) -> Iterator[tuple[Expr, Expr]]:
        """Cuts the visited positions into runs of at most `most`; yields a length and a start."""
        count, first = read.visited
        runs = -(-read.count // most)
        length = -(-read.count // runs)
        per_row = read.count // self.conv.window.size[0]
        always_whole = (per_row if tile.skips_rows else read.count) % length == 0
        with tile.k.loop(divide(count + length - 1, length)[0]) as chunk:
            done = chunk * length
            yield (length if always_whole else minimum(length, count - done)), first + done


class WordPopcount(_Popcount):
    """XOR, count and add on 32-bit lanes. Without AVX-512's count, LLVM expands it."""

    spare_registers, skips_padded_rows = 3, True

    @property
    def instructions(self) -> float:
        return (3 if self.target.has("avx512vpopcntdq") else 12) + self.masked

    def count(self, tile: Tile, read: Reader) -> Cells:
        totals = self.zeros(tile, "uint32", self.width)
        with tile.k.loop(*read.visited) as position:
            for cell, difference in self.differences(tile, read, position):
                totals[cell].value += popcount(difference)
        return {cell: total.value for cell, total in totals.items()}


def _truth_table(function: Callable[[int, int, int], int]) -> int:
    return sum(function(i >> 2, i >> 1 & 1, i & 1) << i for i in range(8))


class CarrySavePopcount(_Popcount):
    """AVX-512: a full adder folds two words into a running bit, and only its carries are counted.

    That is five instructions for two words, where counting each takes six.
    """

    sums_per_cell, steps_at_once, spare_registers = 2, 2, 3
    XOR = _truth_table(lambda a, b, c: a ^ b ^ c)
    # The carry of old + x + y, given old, old ^ x and old ^ x ^ y.
    CARRY = _truth_table(lambda old, half, new: old if old != new else old ^ half)

    def applies(self) -> bool:
        suits = self.target.has("avx512vpopcntdq") and self.target.favours_carry_save
        return suits and super().applies() and not self.masked

    @property
    def instructions(self) -> float:
        return 2.5 + 3 / (self.conv.window.taps * self.steps)

    def count(self, tile: Tile, read: Reader) -> Cells:
        def logic(table: int, a: Expr, b: Expr, c: Expr) -> Expr:
            immediate = splat(table, 1, "int32")
            return k.let(intrinsic("x86.avx512.pternlog.d.512", "uint32x16", a, b, c, immediate))

        k = tile.k
        ones, twos = self.zeros(tile, "uint32", self.width), self.zeros(tile, "uint32", self.width)
        if odd := read.count % 2:
            for cell, difference in self.differences(tile, read, 0):
                ones[cell].value = difference
        with k.loop(read.count // 2) as pair:
            first, second = pair * 2 + odd, pair * 2 + odd + 1
            x, y = read.inputs(first), read.inputs(second)
            v, w = read.weights(first), read.weights(second)
            for p, b in tile.cells():
                old = k.let(ones[p, b].value)
                half = logic(self.XOR, splat(x[p], self.width), old, v[b])
                new = logic(self.XOR, splat(y[p], self.width), half, w[b])
                twos[p, b].value += popcount(logic(self.CARRY, old, half, new))
                ones[p, b].value = new
        return {c: twos[c].value + twos[c].value + popcount(ones[c].value) for c in tile.cells()}


class BytePopcount(_Popcount):
    """NEON: `eor`, `cnt` and `add` on byte lanes, widened before a byte can overflow."""

    MOST_STEPS = 255 // 8

    def applies(self) -> bool:
        return self.target.has("neon") and super().applies()

    @property
    def instructions(self) -> float:
        return 3.1 + self.masked

    @property
    def spare_registers(self) -> int:  # type: ignore[override]
        return self.target.registers // 3 - 1

    @property
    def register_types(self) -> tuple[tuple[str, int], ...]:
        return (("uint8", 4 * self.width),) * 3

    def count(self, tile: Tile, read: Reader) -> Cells:
        name = (
            "aarch64.neon.uaddlp" if self.target.architecture == "aarch64" else "arm.neon.vpaddlu"
        )

        def widen(counts: Expr) -> Expr:
            return intrinsic(name, "uint32x4", intrinsic(name, "uint16x8", counts))

        totals = self.zeros(tile, "uint32", self.width)
        with self.chunks(tile, read, self.MOST_STEPS) as run:
            narrow = self.zeros(tile, "uint8", 4 * self.width)
            with tile.k.loop(*run) as position:
                for cell, difference in self.differences(tile, read, position):
                    narrow[cell].value += popcount(reinterpret(difference, "uint8"))
            for cell, total in totals.items():
                total.value += piecewise(self.pieces, widen, narrow[cell].value)
        return {cell: total.value for cell, total in totals.items()}


class NibbleLookup(_Popcount):
    """x86 without a vector count: four input bits choose a table, which weight nibbles index.

    Lanes are bytes, so one `pshufb` counts four bits for a whole register of outputs.
    """

    MOST_BYTES = 255 // 8
    # [byte, its half, nibble of weights]: both of a byte's tables lie together, to save indexing.
    TABLES = np.bitwise_count(
        (np.arange(256)[:, None, None] >> np.array([[0], [4]]) & 15) ^ np.arange(16)
    ).astype(np.int8)
    form, unit, instructions = "nibbles", 4, 2.2
    steps_at_once, spare_registers, skips_padded_rows = 2, 3, True
    most_blocks = 2  # more would leave too few pixels to share each load of weights
    input_load_cost = 2.5  # a byte, and then a table for each half of it
    weight_load_cost = 1.0  # the loop is bound by issue slots, which loads take too

    def applies(self) -> bool:
        return self.target.is_x86 and super().applies() and not self.masked

    @property
    def width(self) -> int:
        return self.target.vector_bits // 8

    @property
    def pieces(self) -> int:
        return 1

    @property
    def reach(self) -> int:
        return 8

    @property
    def register_types(self) -> tuple[tuple[str, int], ...]:
        return (("uint8", self.width),) * 3

    def multiply_add(self, total: Expr, x: Expr, w: Expr) -> Expr:
        name = {128: "ssse3.pshuf.b.128", 256: "avx2.pshuf.b", 512: "avx512.pshuf.b.512"}
        return total + intrinsic(f"x86.{name[self.width * 8]}", str(total.ty), x, w)

    def count(self, tile: Tile, read: Reader) -> Cells:
        k = tile.k
        tables = k.table(self.TABLES)
        wide = "uint16" if self.conv.fan_in < 2**16 else "uint32"
        totals = self.zeros(tile, wide, self.width)
        with self.chunks(tile, read, self.MOST_BYTES) as run:
            narrow = self.zeros(tile, "uint8", self.width)
            with k.loop(*run) as position:
                w = read.weights(position, 0), read.weights(position, 1)
                for p, loaded in enumerate(read.inputs(position)):
                    first = k.let(cast(loaded, "int32") * 32)
                    for half, at in enumerate((first, first + 16)):
                        table = k.let(join([k.let(tables.load(at, 16))] * (self.width // 16)))
                        for b, nibbles in enumerate(w[half]):
                            total = narrow[p, b]
                            total.value = self.multiply_add(total.value, table, nibbles)
            for cell, total in totals.items():
                total.value += cast(narrow[cell].value, wide)
        return {cell: total.value for cell, total in totals.items()}
