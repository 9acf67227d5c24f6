"""The instruction sets of x86-64."""

from qcompile.codegen.targets.base import (
    Architecture,
    Core,
    Feature,
    InstructionSet,
    register_instruction_sets,
)

# A probe is CPUID's leaf, subleaf, register and bit, and the registers that the system must save.
_EAX, _EBX, _ECX = range(3)
_YMM, _ZMM = 0x06, 0xE6

X86_64 = Architecture(
    "x86_64",
    llvm_name="x86_64",
    llvm_cpu="x86-64",
    debian_name="amd64",
    features={
        "ssse3": Feature("ssse3", (1, 0, _ECX, 9)),
        "sse4.1": Feature("sse4_1", (1, 0, _ECX, 19)),
        "sse4.2": Feature("sse4_2", (1, 0, _ECX, 20)),
        "popcnt": Feature("popcnt", (1, 0, _ECX, 23)),
        "fma": Feature("fma", (1, 0, _ECX, 12, _YMM)),
        "avx2": Feature("avx2", (7, 0, _EBX, 5, _YMM)),
        "avxvnni": Feature("avx_vnni", (7, 1, _EAX, 4, _YMM)),
        "avx512f": Feature("avx512f", (7, 0, _EBX, 16, _ZMM)),
        "avx512dq": Feature("avx512dq", (7, 0, _EBX, 17, _ZMM)),
        "avx512bw": Feature("avx512bw", (7, 0, _EBX, 30, _ZMM)),
        "avx512vl": Feature("avx512vl", (7, 0, _EBX, 31, _ZMM)),
        "avx512vnni": Feature("avx512_vnni", (7, 0, _ECX, 11, _ZMM)),
        "avx512vpopcntdq": Feature("avx512_vpopcntdq", (7, 0, _ECX, 14, _ZMM)),
    },
)

_SSE4 = ("ssse3", "sse4.1", "sse4.2", "popcnt")
_AVX2 = (*_SSE4, "avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")
_ICE_LAKE = (*_VNNI, "avx512vpopcntdq")

_CORE = Core(gigahertz=4, vector_units=4, multipliers=2, load_units=2, load_cycles=0.05)
# Intel's cores give only two ports to 512-bit instructions.
_WIDE_CORE = Core(4, 2, 2, 2, 0.05, first_cache_bytes=48 << 10, second_cache_bytes=1 << 20)

register_instruction_sets(
    InstructionSet("x86-avx512", X86_64, _ICE_LAKE, 512, 32, _WIDE_CORE),
    InstructionSet("x86", X86_64, _AVX2, 256, 16, _CORE),
    InstructionSet("x86-sse4", X86_64, _SSE4, 128, 16, _CORE),
    InstructionSet("x86-cascade-lake", X86_64, _VNNI, 512, 32, _WIDE_CORE, is_named=False),
    InstructionSet("x86-skylake", X86_64, _AVX512, 512, 32, _WIDE_CORE, is_named=False),
    InstructionSet("x86-alder-lake", X86_64, (*_AVX2, "avxvnni"), 256, 16, _CORE, is_named=False),
)
