"""What a target is: an instruction set, on a platform."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Feature:
    """How a CPU shows that it has a feature."""

    linux_name: str  # in /proc/cpuinfo
    probe: tuple[int, ...]  # what the runtime's `qc_cpu_has` asks the CPU; see cpu.c


@dataclass(frozen=True)
class Architecture:
    """A family of CPUs that run one kind of executable."""

    name: str  # as Zig and QEMU call it
    llvm_name: str
    llvm_cpu: str
    features: Mapping[str, Feature] = field(compare=False)  # by their names in LLVM
    debian_name: str
    abi: str = ""
    baseline_flags: tuple[str, ...] = ()
    """Hold the runtime's C to what every such CPU has, so that it can refuse an old one."""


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
    features: tuple[str, ...]  # the runtime checks each at load
    vector_bits: int
    registers: int
    core: Core
    is_named: bool = True
    """If false, users cannot ask for it by name, but `host` may stand for it."""

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def is_x86(self) -> bool:
        return self.architecture.name == "x86_64"

    @property
    def is_aarch64(self) -> bool:
        return self.architecture.name == "aarch64"

    @property
    def lanes(self) -> int:
        """How many 32-bit values a register holds."""
        return self.vector_bits // 32

    @property
    def block_width(self) -> int:
        """The channels that kernels handle at once: at least a byte's worth of packed bits."""
        return max(8, self.lanes)


@dataclass(frozen=True)
class Platform:
    """An operating system: how to compile for it, and the runtime's port to it."""

    name: str
    port: str  # a file in runtime/ports
    llvm_triple: Callable[[Architecture], str]
    zig_triple: Callable[[Architecture, bool], str]  # the flag asks for a static program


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
        options: dict[str, object] = {
            "kind": "llvm",
            "mtriple": self.platform.llvm_triple(architecture),
            "mcpu": architecture.llvm_cpu,
            "mattr": [f"+{feature}" for feature in self.isa.features],
        }
        return options | ({"mfloat-abi": "hard"} if architecture.abi.endswith("hf") else {})


INSTRUCTION_SETS: dict[str, InstructionSet] = {}


def register_instruction_sets(*sets: InstructionSet) -> None:
    """Make each a target of its name."""
    INSTRUCTION_SETS.update((isa.name, isa) for isa in sets)
