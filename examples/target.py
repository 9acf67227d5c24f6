"""A target: qcompile build --plugin examples/target.py --target atom"""

from dataclasses import replace

from qcompile.codegen.targets import INSTRUCTION_SETS, Core, register_instruction_sets

# The same instructions as x86-sse4, but the cost model knows that this core multiplies slowly.
core = Core(gigahertz=2, vector_units=2, multipliers=0.5, load_units=1, load_cycles=0.25)
register_instruction_sets(replace(INSTRUCTION_SETS["x86-sse4"], name="atom", core=core))
