"""ARM's microcontrollers, and the platform that has no operating system."""

from dataclasses import dataclass, replace

from qcompile.codegen.targets.base import (
    Architecture,
    Core,
    FloatAbi,
    InstructionSet,
    Platform,
    register_instruction_sets,
    register_platform,
)
from qcompile.errors import QCompileError

THUMB = Architecture("thumb", "thumb", "generic", features={}, platform="bare-metal")


@dataclass(frozen=True)
class Board:
    """What QEMU emulates a core on."""

    options: tuple[str, ...]
    vectors: int  # the address at which the core starts
    memory: int  # the address of its largest RAM
    memory_bytes: int


@dataclass(frozen=True)
class Processor:
    version: str  # of the architecture, as a triple has it
    fpu: str  # the least that any such chip with an FPU has, as Zig names it
    board: Board


_MICROBIT = ("-M", "microbit", "-global", f"nrf51-soc.sram-size={16 << 20}")
PROCESSORS = {
    "cortex-m0": Processor("v6m", "", Board(_MICROBIT, 0, 0x2000_0000, 16 << 20)),
    "cortex-m4": Processor(
        "v7em", "vfp4d16sp", Board(("-M", "mps2-an386"), 0, 0x2100_0000, 16 << 20)
    ),
    "cortex-m7": Processor(
        "v7em", "fp_armv8d16sp", Board(("-M", "mps2-an500"), 0, 0x6000_0000, 16 << 20)
    ),
    "cortex-m33": Processor(
        "v8m.main", "fp_armv8d16sp", Board(("-M", "mps2-an505"), 0x1000_0000, 0x8000_0000, 16 << 20)
    ),
    "cortex-m55": Processor(
        "v8.1m.main", "fp_armv8d16", Board(("-M", "mps3-an547"), 0, 0x6000_0000, 256 << 20)
    ),
}
_SCALAR_REGISTERS, _HELIUM_REGISTERS = 13, 8
_NO_CACHE = 1 << 30  # all memory counts as near


def _core(gigahertz: float, instructions_per_cycle: float) -> Core:
    """Loads take turns with the arithmetic."""
    rate = instructions_per_cycle
    return Core(gigahertz, rate, min(rate, 1), rate, 1 / rate, _NO_CACHE, _NO_CACHE, 4)


def _scalar(name: str, core: Core, *features: str) -> InstructionSet:
    abi: FloatAbi = "hard" if PROCESSORS[name].fpu else "soft"
    return InstructionSet(
        name, THUMB, features, 32, _SCALAR_REGISTERS, core, True, name, abi, for_size=True
    )


register_instruction_sets(
    _scalar("cortex-m0", _core(0.048, 0.7), "strict-align"),
    _scalar("cortex-m4", _core(0.12, 0.8), "dsp"),
    _scalar("cortex-m33", _core(0.15, 0.9), "dsp"),
    _scalar("cortex-m7", _core(0.48, 1.4), "dsp"),
    replace(
        _scalar("cortex-m55", _core(0.4, 0.7), "dsp", "mve", "mve.fp"),
        vector_bits=128,
        registers=_HELIUM_REGISTERS,
    ),
)


def with_float_abi(isa: InstructionSet, abi: FloatAbi) -> InstructionSet:
    """The instruction set for firmware that is compiled with `-mfloat-abi=ABI`."""
    if isa.architecture != THUMB:
        raise QCompileError(f"--float-abi is for the Cortex-M targets, not for {isa.name}")
    if abi != "soft":
        if not PROCESSORS[isa.llvm_cpu].fpu:
            raise QCompileError(f"{isa.name} has no FPU, so its --float-abi is always soft")
        return replace(isa, float_abi=abi)
    # Helium's vectors are the FPU's registers.
    features = tuple(feature for feature in isa.features if not feature.startswith("mve"))
    return replace(
        isa, features=features, vector_bits=32, registers=_SCALAR_REGISTERS, float_abi=abi
    )


def _abi(isa: InstructionSet) -> str:
    return "eabihf" if isa.float_abi == "hard" else "eabi"


def _llvm_options(isa: InstructionSet) -> dict[str, object]:
    absent = ["-fp64"] if isa.has_fpu else ["+soft-float", "-fpregs"]
    return {
        "mattr": [*(f"+{feature}" for feature in isa.features), *absent],
        "mfloat-abi": "hard" if isa.float_abi == "hard" else "soft",
        "vector-width": 128,
        "opt-level": 1 if isa.for_size else 2,  # higher levels unroll, and flash is scarce
    }


def _zig_flags(isa: InstructionSet) -> list[str]:
    fpu = f"+{PROCESSORS[isa.llvm_cpu].fpu}" if isa.float_abi == "hard" else ""
    cpu = isa.llvm_cpu.replace("-", "_") + fpu
    sections = ["-ffunction-sections", "-fdata-sections", "-fno-unwind-tables"]
    return ["-target", f"thumb-freestanding-{_abi(isa)}", f"-mcpu={cpu}", *sections]


BARE_METAL = register_platform(
    Platform(
        "bare-metal",
        ("thumb",),
        ("bare.c",),
        # LLVM calls the EABI's arithmetic routines only if the triple has all four parts.
        lambda isa: f"thumb{PROCESSORS[isa.llvm_cpu].version}-unknown-none-{_abi(isa)}",
        _zig_flags,
        _llvm_options,
        is_hosted=False,
    )
)
