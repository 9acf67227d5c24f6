"""From floats to the nearest integers, and from those to narrow lanes, in few instructions."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from qcompile.codegen.targets import InstructionSet
from qcompile.codegen.tir import (
    Builder,
    Expr,
    by_register,
    cast,
    fence,
    intrinsic,
    join,
    lanes_of,
    like,
    maximum,
    minimum,
    reinterpret,
    select,
    shuffle,
    splat,
    take,
    vector_type,
)

ROUNDER = 1.5 * 2**23
"""Adding it leaves a float's nearest integer, ties to even, in the low bits."""

_X86_PREFIXES = {128: "x86.sse2.{}.128", 256: "x86.avx2.{}", 512: "x86.avx512.{}.512"}
_WASM_PACKS = {
    "packssdw": "wasm.narrow.signed",
    "packsswb": "wasm.narrow.signed",
    "packuswb": "wasm.narrow.unsigned",
}
_CURRENT_ROUNDING = 4


def nearest_integers(
    k: Builder, isa: InstructionSet, x: Expr, lo: int, hi: int, may_overflow: bool
) -> Expr:
    """Ties go to even. Where `x` lies outside [lo, hi], the result is at that end or beyond it."""
    registers, rest = divmod(lanes_of(x), isa.lanes)
    if not rest and isa.architecture.name == "aarch64":
        to_integers = partial(intrinsic, "aarch64.neon.fcvtns", "int32x4")
        return by_register(registers, to_integers, x)
    if not rest and isa.is_x86:
        # An overflow of either sign gives the least integer.
        x = k.let(select(like(x, hi) < x, like(x, hi), x)) if may_overflow else x
        return by_register(registers, _x86_nearest, x)
    if not rest and isa.has("mve.fp"):
        signed = splat(0, 1, "int32")
        return by_register(registers, partial(intrinsic, "arm.mve.vcvtn", "int32x4", signed), x)
    if isa.architecture.name == "thumb" and isa.has_fpu:
        x = k.let(x)
        lanes = (intrinsic("arm.vcvtr", "float32", take(x, n, 1)) for n in range(lanes_of(x)))
        return reinterpret(join(list(lanes)), "int32")
    x = k.let(select(x > like(x, lo), x, like(x, lo)))
    x = select(x < like(x, hi), x, like(x, hi))
    return reinterpret(x + like(x, ROUNDER), "int32") - int(np.float32(ROUNDER).view(np.int32))


def _x86_nearest(x: Expr) -> Expr:
    result = vector_type("int32", lanes := lanes_of(x))
    if lanes < 16:
        return intrinsic("x86.sse2.cvtps2dq" if lanes == 4 else "x86.avx.cvt.ps2dq.256", result, x)
    unmasked = splat(0, lanes, "int32"), splat(-1, 1, "int16"), splat(_CURRENT_ROUNDING, 1, "int32")
    return intrinsic("x86.avx512.mask.cvtps2dq.512", result, x, *unmasked)


def saturated(k: Builder, isa: InstructionSet, vectors: Sequence[Expr], dtype: str) -> Expr:
    """Vectors of int32 as one vector of bytes or int16, each lane held to that type's range."""
    lanes = sum(map(lanes_of, vectors))
    if isa.is_scalar or isa.has("mve"):
        return _clamped(join(vectors), dtype)
    can_pack = isa.is_x86 or isa.has("simd128")
    if not can_pack or any(lanes_of(vector) % isa.lanes for vector in vectors):
        shorts = _clamped(join(vectors), "int16")
        return shorts if dtype == "int16" else _clamped(k.let(shorts), dtype)
    registers = [take(v, n, isa.lanes) for v in vectors for n in range(0, lanes_of(v), isa.lanes)]
    count = 4 // np.dtype(dtype).itemsize
    registers += registers[-1:] * (-len(registers) % count)
    groups = (registers[first : first + count] for first in range(0, len(registers), count))
    return take(join([k.let(_packed(isa, group, dtype)) for group in groups]), 0, lanes)


def _clamped(x: Expr, dtype: str) -> Expr:
    limits = np.iinfo(dtype)
    return cast(minimum(maximum(x, like(x, int(limits.min))), like(x, int(limits.max))), dtype)


def _packed(isa: InstructionSet, registers: Sequence[Expr], dtype: str) -> Expr:
    def pack(name: str, result: str, a: Expr, b: Expr) -> Expr:
        full_name = _X86_PREFIXES[isa.vector_bits].format(name) if isa.is_x86 else _WASM_PACKS[name]
        return intrinsic(full_name, vector_type(result, 2 * lanes_of(a)), a, b)

    packed = pack("packssdw", "int16", *registers[:2])
    if dtype != "int16":
        name = "packuswb" if dtype == "uint8" else "packsswb"
        packed = pack(name, dtype, packed, pack("packssdw", "int16", *registers[2:]))
    if isa.vector_bits == 128:
        return packed
    # The instructions work within each 128 bits, which leaves the registers' parts interleaved.
    order = np.arange(isa.lanes).reshape(-1, len(registers), 4 // len(registers)).swapaxes(0, 1)
    return reinterpret(fence(shuffle([reinterpret(packed, "int32")], order.ravel())), dtype)
