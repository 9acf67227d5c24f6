"""The Linux platform."""

from qcompile.codegen.targets.base import Architecture, Platform

OLDEST_GLIBC = "2.17"


def _llvm_triple(architecture: Architecture) -> str:
    return f"{architecture.llvm_name}-linux-gnu{architecture.abi}"


def _zig_triple(architecture: Architecture, static: bool) -> str:
    # glibc cannot be linked statically, but musl can.
    libc = f"musl{architecture.abi}" if static else f"gnu{architecture.abi}.{OLDEST_GLIBC}"
    return f"{architecture.name}-linux-{libc}"


LINUX = Platform("linux", "linux.c", _llvm_triple, _zig_triple)
