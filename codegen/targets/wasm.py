"""WebAssembly with SIMD, and the platform of browsers and Node."""

from qcompile.codegen.targets.base import (
    Architecture,
    Core,
    InstructionSet,
    Platform,
    register_instruction_sets,
    register_platform,
)

WASM32 = Architecture(
    "wasm32", "wasm32", "generic", features={}, llvm_options={"vector-width": 128}, platform="web"
)

# Engines map its vectors onto the host's. On x86 that leaves 13 registers, and no fused multiply.
_HOST = Core(gigahertz=3.5, vector_units=4, multipliers=2, load_units=2, load_cycles=0.15)

register_instruction_sets(InstructionSet("wasm", WASM32, ("simd128",), 128, 14, _HOST))

WEB = register_platform(
    Platform(
        "web",
        ("wasm32",),
        ("bare.c",),
        lambda isa: "wasm32-unknown-unknown",
        lambda isa: ["-target", "wasm32-freestanding", "-msimd128", "-mbulk-memory"],
        is_hosted=False,
    )
)
