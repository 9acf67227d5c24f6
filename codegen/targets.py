"""The CPUs that a build can be for."""

from dataclasses import dataclass, replace
from pathlib import Path

from qcompile.errors import QCompileError, look_up
from qcompile.runtime.loader import host_architecture

OLDEST_GLIBC = "2.17"


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]  # by their names in LLVM; the runtime checks each at load
    favours_carry_save: bool = True

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def vector_bits(self) -> int:
        return 512 if self.has("avx512f") else 256 if self.has("avx2") else 128

    @property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or self.architecture == "aarch64" else 16

    @property
    def lanes(self) -> int:
        """32-bit values to a register."""
        return self.vector_bits // 32

    @property
    def width(self) -> int:
        """Channels that kernels handle at once: at least a byte of packed bits."""
        return max(8, self.lanes)

    @property
    def abi(self) -> str:
        return "eabihf" if self.architecture == "arm" else ""

    @property
    def llvm(self) -> dict[str, object]:
        """TVM's description of it."""
        machine = "armv7a" if self.architecture == "arm" else self.architecture
        options: dict[str, object] = {
            "kind": "llvm",
            "mtriple": f"{machine}-linux-gnu{self.abi}",
            "mcpu": "x86-64" if self.is_x86 else "generic",
            "mattr": [f"+{feature}" for feature in self.features],
        }
        return options | ({"mfloat-abi": "hard"} if self.abi else {})


_SSE4 = ("ssse3", "sse4.1", "sse4.2", "popcnt")
_AVX2 = (*_SSE4, "avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")

TARGETS = {
    target.name: target
    for target in (
        Target("x86-avx512", "x86_64", (*_AVX512, "avx512vnni", "avx512vpopcntdq")),
        Target("x86", "x86_64", _AVX2),
        Target("x86-sse4", "x86_64", _SSE4),
        Target("arm-dotprod", "aarch64", ("neon", "dotprod")),
        Target("arm", "aarch64", ("neon",)),
        Target("armv7", "arm", ("neon",)),
    )
}

# Hosts that lie between the named targets, best first.
_PARTIAL_X86 = [
    Target("host", "x86_64", features)
    for features in ((*_AVX512, "avx512vnni"), _AVX512, (*_AVX2, "avxvnni"))
]
_LINUX_NAMES = {"asimd": "neon", "asimddp": "dotprod", "sse4_1": "sse4.1", "sse4_2": "sse4.2"}


def find_target(name: str) -> Target:
    if name != "host":
        return look_up("target", name, {**TARGETS, "host": TARGETS["x86"]})
    best, *others = TARGETS.values()
    for target in (best, *_PARTIAL_X86, *others):
        if runs_here(target.architecture, target.features):
            # AMD's vector units outrun the register copies that carry-save needs.
            is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
            return replace(target, name="host", favours_carry_save=not is_amd)
    raise QCompileError(f"no target suits this machine; choose one of {', '.join(TARGETS)}")


def runs_here(architecture: str, features: tuple[str, ...]) -> bool:
    if architecture != host_architecture():
        return False
    words = Path("/proc/cpuinfo").read_text().split()
    return {_LINUX_NAMES.get(word, word.replace("_", "")) for word in words}.issuperset(features)
