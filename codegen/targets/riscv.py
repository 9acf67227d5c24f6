"""The instruction sets of 64-bit RISC-V."""

from qcompile.codegen.targets.base import (
    Architecture,
    Core,
    Feature,
    InstructionSet,
    register_instruction_sets,
)

# A probe is a bit of the word of extensions that Linux's `riscv_hwprobe` gives.
RISCV64 = Architecture(
    "riscv64",
    llvm_name="riscv64",
    llvm_cpu="generic-rv64",
    debian_name="riscv64",
    features={"zbb": Feature("zbb", (0, 4)), "v": Feature("zve64d", (0, 2))},
    llvm_options={"mabi": "lp64d"},
    qemu_cpu="rv64,zbb=true,v=true,vlen=128,vext_spec=v1.0",
)

_SCALAR = ("m", "a", "f", "d", "c", "zbb")
_SIFIVE_U74 = Core(1.5, 2, 1, load_units=1, load_cycles=0.5, far_bytes_per_cycle=1)
_SPACEMIT_X60 = Core(1.6, 1, 1, load_units=1, load_cycles=0.5, far_bytes_per_cycle=2)

register_instruction_sets(
    InstructionSet("riscv64", RISCV64, _SCALAR, 32, 28, _SIFIVE_U74),
    InstructionSet("riscv64-vector", RISCV64, (*_SCALAR, "v"), 128, 30, _SPACEMIT_X60),
)
