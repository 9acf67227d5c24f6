"""What a target is: an instruction set, on a platform."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

FloatAbi = Literal["hard", "softfp", "soft"]
"""Floats are passed in the FPU's registers; or only computed there; or there is no FPU."""


@dataclass(frozen=True)
class Feature:
    """How a CPU shows that it has a feature."""

    linux_name: str  # in /proc/cpuinfo
    probe: tuple[int, ...]  # what the runtime's `qc_cpu_has` asks the CPU; see cpu.c
    macos_name: str = ""  # in `sysctl hw.optional`


@dataclass(frozen=True)
class Architecture:
    """A family of CPUs that run one kind of executable."""

    name: str  # as Zig and QEMU call it
    llvm_name: str
    llvm_cpu: str
    features: Mapping[str, Feature] = field(compare=False)
    """Those that the runtime checks at load, by their names in LLVM."""
    debian_name: str = ""
    abi: str = ""
    baseline_flags: tuple[str, ...] = ()
    """Hold the runtime's C to what every such CPU has, so that it can refuse an old one."""
    llvm_options: Mapping[str, object] = field(default_factory=dict, compare=False)
    qemu_cpu: str = "max"
    platform: str = "linux"  # unless the user names another


@dataclass(frozen=True)
class Core:
    """A typical core with an instruction set, as the cost model sees it."""

    gigahertz: float
    vector_units: float  # vector instructions of any kind in a cycle
    multipliers: float  # how many of those may be multiplications
    load_units: float
    load_cycles: float  # what a load adds even when a unit is free for it
    first_cache_bytes: int = 32 << 10
    second_cache_bytes: int = 512 << 10
    far_bytes_per_cycle: float = 20  # from beyond the second cache

    def cycles(self, multiplies: float = 0, others: float = 0) -> float:
        """The time of so many independent vector instructions."""
        return max(multiplies / self.multipliers, (multiplies + others) / self.vector_units)


@dataclass(frozen=True)
class InstructionSet:
    """All that kernels need to know of a target."""

    name: str
    architecture: Architecture
    features: tuple[str, ...]  # by their names in LLVM
    vector_bits: int  # 32 for a core without vectors
    registers: int
    core: Core
    is_named: bool = True
    """If false, users cannot ask for it by name, but `host` may stand for it."""
    llvm_cpu: str = ""  # if it is more particular than its architecture's
    float_abi: FloatAbi = "hard"
    for_size: bool = False
    """True if memory counts for more than time."""

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def is_x86(self) -> bool:
        return self.architecture.name == "x86_64"

    @property
    def is_aarch64(self) -> bool:
        return self.architecture.name == "aarch64"

    @property
    def is_scalar(self) -> bool:
        """True if LLVM must take each vector apart, and work on its lanes one by one."""
        return self.lanes == 1

    @property
    def has_fpu(self) -> bool:
        return self.float_abi != "soft"

    @property
    def lanes(self) -> int:
        """How many 32-bit values a register holds."""
        return self.vector_bits // 32

    @property
    def block_width(self) -> int:
        """The channels that kernels handle at once: at least a byte's worth of packed bits."""
        return max(8, self.lanes)

    @property
    def block_registers(self) -> int:
        """How many registers a block of 32-bit values fills."""
        return self.block_width // self.lanes


@dataclass(frozen=True)
class Platform:
    """An operating system, or the lack of one: how to compile for it, and its runtime's port."""

    name: str
    architectures: tuple[str, ...]
    ports: tuple[str, ...]  # files in runtime/ports
    llvm_triple: Callable[[InstructionSet], str]
    zig_flags: Callable[[InstructionSet], list[str]]
    llvm_options: Callable[[InstructionSet], dict[str, object]] = lambda isa: {}
    is_hosted: bool = True
    """True if it has a C library, a heap and threads."""


@dataclass(frozen=True)
class Target:
    isa: InstructionSet
    platform: Platform

    @property
    def name(self) -> str:
        return self.isa.name

    @property
    def llvm(self) -> dict[str, object]:
        """TVM's description of it."""
        architecture = self.isa.architecture
        return {
            "kind": "llvm",
            "mtriple": self.platform.llvm_triple(self.isa),
            "mcpu": self.isa.llvm_cpu or architecture.llvm_cpu,
            "mattr": [f"+{feature}" for feature in self.isa.features],
            **architecture.llvm_options,
            **self.platform.llvm_options(self.isa),
        }


INSTRUCTION_SETS: dict[str, InstructionSet] = {}
PLATFORMS: dict[str, Platform] = {}


def register_instruction_sets(*sets: InstructionSet) -> None:
    """Make each a target of its name."""
    INSTRUCTION_SETS.update((isa.name, isa) for isa in sets)


def register_platform(platform: Platform) -> Platform:
    PLATFORMS[platform.name] = platform
    return platform
