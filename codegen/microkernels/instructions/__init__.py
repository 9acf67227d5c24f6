"""How CPUs multiply and add. A file here that defines an `Instruction` registers it."""

from qcompile.codegen.microkernels.instructions.base import INSTRUCTIONS, Instruction, Ranges
from qcompile.common.plugins import import_modules_of

__all__ = ["INSTRUCTIONS", "Instruction", "Ranges"]

import_modules_of(__name__)
