"""Looks into compiled files that this machine cannot run."""

import subprocess
import sys
import tempfile
from pathlib import Path

import capstone
import lief


def members(archive):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        command = [sys.executable, "-m", "ziglang", "ar", "x", Path(archive).resolve()]
        subprocess.run(command, cwd=folder, check=True)
        return [lief.parse(path) for path in sorted(Path(folder).iterdir())]


def instructions(binary):
    """The text of each instruction of an AArch64 or Thumb file."""
    if binary.abstract.header.is_64:
        decoder = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    else:
        decoder = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB)
    decoder.skipdata = True
    for section in binary.sections:
        if section.name.startswith((".text", "__text")):
            for _, _, name, operands in decoder.disasm_lite(bytes(section.content), 0):
                yield f"{name} {operands}"
