"""What this machine can run."""

import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from qcompile.codegen.targets.base import INSTRUCTION_SETS, Architecture, InstructionSet
from qcompile.errors import QCompileError
from qcompile.runtime.loader import host_architecture


def find_architecture(name: str) -> Architecture:
    return next(i.architecture for i in INSTRUCTION_SETS.values() if i.architecture.name == name)


def runs_here(architecture: str, features: Iterable[str]) -> bool:
    """Whether this machine's CPU is of that architecture, and has all those features."""
    if architecture != host_architecture():
        return False
    known = find_architecture(architecture).features
    wanted = (known[feature] for feature in features if feature in known)
    return all({feature.linux_name, feature.macos_name} & _cpu_words() for feature in wanted)


def host_instruction_set() -> InstructionSet:
    usable = [i for i in INSTRUCTION_SETS.values() if runs_here(i.architecture.name, i.features)]
    if not usable:
        raise QCompileError("no target suits this machine's CPU; name one with --target")
    best = max(usable, key=lambda isa: len(isa.features))
    # AMD's cores have four vector units at every width.
    core = replace(best.core, vector_units=4) if "AuthenticAMD" in _cpu_words() else best.core
    return replace(best, name="host", core=core)


@cache
def _cpu_words() -> set[str]:
    if sys.platform == "darwin":
        listed = subprocess.check_output(["/usr/sbin/sysctl", "hw.optional"], text=True)
        return set(re.findall(r"(?m)^hw\.optional\.(\S+): 1$", listed))
    described = Path("/proc/cpuinfo").read_text()
    return {*described.split(), *re.findall(r"(?<=_)z[a-z0-9]+", described)}  # as in rv64gc_zbb
