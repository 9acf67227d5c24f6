"""The machines that a build can be for. Each file here adds instruction sets or a platform."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from qcompile.codegen.targets.base import (
    INSTRUCTION_SETS,
    Architecture,
    Core,
    InstructionSet,
    Target,
    register_instruction_sets,
)
from qcompile.codegen.targets.linux import LINUX
from qcompile.common.plugins import import_modules_of
from qcompile.errors import QCompileError, unknown_name
from qcompile.runtime.loader import host_architecture

__all__ = [
    "INSTRUCTION_SETS",
    "LINUX",
    "Core",
    "InstructionSet",
    "Target",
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


def find_target(target: str | Target) -> Target:
    """The target of this name; `host` is the best one that this machine runs."""
    if isinstance(target, Target):
        return target
    if target == "host":
        return Target(_host_instruction_set(), LINUX)
    if target not in target_names():
        raise unknown_name("target", target, ["host", *target_names()])
    return Target(INSTRUCTION_SETS[target], LINUX)


def target_with(architecture: str, features: Iterable[str]) -> Target:
    """The target that a build's manifest describes."""
    sets = [i for i in INSTRUCTION_SETS.values() if i.architecture.name == architecture]
    return Target(min(sets, key=lambda isa: len(set(isa.features) ^ set(features))), LINUX)


def find_architecture(name: str) -> Architecture:
    return next(i.architecture for i in INSTRUCTION_SETS.values() if i.architecture.name == name)


def runs_here(architecture: str, features: Iterable[str]) -> bool:
    """Whether this machine's CPU is of that architecture, and has all those features."""
    if architecture != host_architecture():
        return False
    known = find_architecture(architecture).features
    return {known[feature].linux_name for feature in features} <= _cpu_words()


def _cpu_words() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())


def _host_instruction_set() -> InstructionSet:
    usable = [i for i in INSTRUCTION_SETS.values() if runs_here(i.architecture.name, i.features)]
    if not usable:
        raise QCompileError(f"no target suits this machine; choose one of {target_names()}")
    best = max(usable, key=lambda isa: len(isa.features))
    # AMD's cores have four vector units at every width.
    core = replace(best.core, vector_units=4) if "AuthenticAMD" in _cpu_words() else best.core
    return replace(best, name="host", core=core)
