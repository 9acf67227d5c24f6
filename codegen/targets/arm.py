"""The instruction sets of 64-bit and 32-bit ARM."""

from qcompile.codegen.targets.base import (
    Architecture,
    Core,
    Feature,
    InstructionSet,
    register_instruction_sets,
)

# A probe is one of Linux's two words of hardware capabilities, and a bit of it. The ports to
# other systems answer in the same words.
AARCH64 = Architecture(
    "aarch64",
    llvm_name="aarch64",
    llvm_cpu="generic",
    debian_name="arm64",
    features={
        "neon": Feature("asimd", (0, 1), "neon"),
        "dotprod": Feature("asimddp", (0, 20), "arm.FEAT_DotProd"),
        "i8mm": Feature("i8mm", (1, 13), "arm.FEAT_I8MM"),
    },
)
ARM32 = Architecture(
    "arm",
    llvm_name="armv7a",
    llvm_cpu="generic",
    debian_name="armhf",
    features={"neon": Feature("neon", (0, 12))},
    abi="eabihf",
    baseline_flags=("-mcpu=generic+v7a+vfp3d16-neon-d32",),
    llvm_options={"mfloat-abi": "hard"},
)

# Small cores have one load port, which shares issue slots with the arithmetic.
_CORTEX_A72 = Core(1.8, 2, 1, load_units=1, load_cycles=0.25, far_bytes_per_cycle=2)
_CORTEX_A76 = Core(2.4, 2, 2, load_units=2, load_cycles=0.25, far_bytes_per_cycle=5)
_NEOVERSE_N2 = Core(3.0, 2, 2, load_units=3, load_cycles=0.2, far_bytes_per_cycle=8)

register_instruction_sets(
    InstructionSet("arm-i8mm", AARCH64, ("neon", "dotprod", "i8mm"), 128, 32, _NEOVERSE_N2),
    InstructionSet("arm-dotprod", AARCH64, ("neon", "dotprod"), 128, 32, _CORTEX_A76),
    InstructionSet("arm", AARCH64, ("neon",), 128, 32, _CORTEX_A72),
    InstructionSet("armv7", ARM32, ("neon",), 128, 16, _CORTEX_A72),
)
