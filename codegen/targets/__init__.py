"""The machines that a build can be for. Each file here adds instruction sets or a platform."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast, get_args

from qcompile.codegen.targets.base import (
    INSTRUCTION_SETS,
    PLATFORMS,
    Core,
    FloatAbi,
    InstructionSet,
    Target,
    register_instruction_sets,
)
from qcompile.codegen.targets.cortex_m import with_float_abi
from qcompile.codegen.targets.host import find_architecture, host_instruction_set, runs_here
from qcompile.codegen.targets.linux import LINUX
from qcompile.common.plugins import import_modules_of
from qcompile.errors import QCompileError, look_up, unknown_name
from qcompile.runtime.loader import host_system

__all__ = [
    "INSTRUCTION_SETS",
    "LINUX",
    "Core",
    "InstructionSet",
    "Target",
    "default_target",
    "find_architecture",
    "find_target",
    "register_instruction_sets",
    "runs_here",
    "target_names",
    "target_with",
]

import_modules_of(__name__)


def target_names() -> list[str]:
    return [name for name, isa in INSTRUCTION_SETS.items() if isa.is_named]


def default_target(isa: InstructionSet) -> Target:
    return Target(isa, PLATFORMS[isa.architecture.platform])


def find_target(
    target: str | Target,
    os: str | None = None,
    optimize: str | None = None,
    float_abi: str | None = None,
) -> Target:
    """The target of this name; `host` is the best one that this machine runs.

    The other arguments are `build`'s, and replace the target's defaults.
    """
    found = target if isinstance(target, Target) else _named(target)
    isa, platform = found.isa, found.platform
    if os:
        platform = look_up("os", os, PLATFORMS)
        suited = [p.name for p in PLATFORMS.values() if isa.architecture.name in p.architectures]
        if os not in suited:
            raise QCompileError(f"{isa.name} builds for {' or '.join(suited)}, not for {os}")
    if optimize:
        isa = replace(isa, for_size=look_up("goal", optimize, {"speed": False, "size": True}))
    if float_abi:
        if float_abi not in get_args(FloatAbi):
            raise unknown_name("float ABI", float_abi, get_args(FloatAbi))
        isa = with_float_abi(isa, cast(FloatAbi, float_abi))
    return Target(isa, platform)


def _named(name: str) -> Target:
    if name == "host":
        return Target(host_instruction_set(), PLATFORMS[host_system()])
    if name not in target_names():
        raise unknown_name("target", name, ["host", *target_names()])
    return default_target(INSTRUCTION_SETS[name])


def target_with(architecture: str, features: Iterable[str]) -> Target:
    """The target that the manifest of a build for this machine describes."""
    sets = [i for i in INSTRUCTION_SETS.values() if i.architecture.name == architecture]
    nearest = min(sets, key=lambda isa: len(set(isa.features) ^ set(features)))
    return Target(nearest, PLATFORMS[host_system()])
