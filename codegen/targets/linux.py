"""The Linux platform, and Android, which is Linux with another C library."""

from qcompile.codegen.targets.base import InstructionSet, Platform, register_platform

OLDEST_GLIBC = "2.17"
OLDEST_RISCV_GLIBC = "2.27"
OLDEST_ANDROID = 29  # the first with native thread-local variables
_PORTS = ("linux.c", "posix.c")


def zig_flags(isa: InstructionSet, system: str) -> list[str]:
    """For a system that runs position-independent code on the architecture's plainest CPU."""
    architecture = isa.architecture
    return ["-target", f"{architecture.name}-{system}", *architecture.baseline_flags, "-fPIC"]


def _glibc(isa: InstructionSet) -> list[str]:
    oldest = OLDEST_RISCV_GLIBC if isa.architecture.name == "riscv64" else OLDEST_GLIBC
    return zig_flags(isa, f"linux-gnu{isa.architecture.abi}.{oldest}")


def musl_flags(isa: InstructionSet) -> list[str]:
    """glibc cannot be linked statically, but musl can."""
    return zig_flags(isa, f"linux-musl{isa.architecture.abi}")


LINUX = register_platform(
    Platform(
        "linux",
        ("x86_64", "aarch64", "arm", "riscv64"),
        _PORTS,
        lambda isa: f"{isa.architecture.llvm_name}-linux-gnu{isa.architecture.abi}",
        _glibc,
    )
)
ANDROID = register_platform(
    Platform(
        "android",
        ("aarch64", "x86_64"),
        _PORTS,
        # LLVM leaves x18 to Android only if the triple has all four parts.
        lambda isa: f"{isa.architecture.llvm_name}-unknown-linux-android{OLDEST_ANDROID}",
        lambda isa: zig_flags(isa, f"linux-android.{OLDEST_ANDROID}"),
    )
)
