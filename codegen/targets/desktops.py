"""The Windows and macOS platforms."""

from qcompile.codegen.targets.base import InstructionSet, Platform, register_platform
from qcompile.codegen.targets.linux import zig_flags

OLDEST_MACOS = "11.0"


def _apple_triple(isa: InstructionSet) -> str:
    return f"{'arm64' if isa.is_aarch64 else 'x86_64'}-apple-macosx{OLDEST_MACOS}"


WINDOWS = register_platform(
    Platform(
        "windows",
        ("x86_64", "aarch64"),
        ("windows.c",),
        lambda isa: f"{isa.architecture.llvm_name}-w64-windows-gnu",
        lambda isa: zig_flags(isa, "windows-gnu"),
    )
)
MACOS = register_platform(
    Platform(
        "macos",
        ("aarch64", "x86_64"),
        ("macos.c", "posix.c"),
        _apple_triple,
        lambda isa: zig_flags(isa, f"macos.{OLDEST_MACOS}"),
    )
)
