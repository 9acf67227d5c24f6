"""Writes out each kernel for people to read."""

from pathlib import Path

from qcompile.codegen.emit.llvm import compile_functions
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.program import Program
from qcompile.codegen.schedules.nest import unscheduled


def dump_kernels(program: Program, folder: Path) -> None:
    """For each step its whole TIR and its assembly; for each layer in it, its schedule."""
    folder.mkdir(parents=True, exist_ok=True)
    assembly: dict[int, str] = {}
    for number, call in enumerate(program.calls):
        function = program.functions[call.function]
        if call.function not in assembly:
            module = compile_functions([function], [f"kernel{call.function}"], program.target)
            assembly[call.function] = module.inspect_source("asm")
        stem = f"{number:03}-{'output' if call.step.source else call.step.head.op.name}"
        files = {"kernel.tir": function.script(), "s": assembly[call.function]}
        layers = [link for link in call.step.chain if link.nest]
        for index, layer in enumerate(layers):
            prefix = f"layer{index}." if len(layers) > 1 else ""
            files |= {prefix + name: text for name, text in _schedule_files(layer).items()}
        for suffix, text in files.items():
            (folder / f"{stem}.{suffix}").write_text(f"{text}\n", "utf-8")


def _schedule_files(step: Step) -> dict[str, str]:
    assert step.choice and step.nest
    title = f"# {step.head.name!r}: {step.choice.kernel.name}, {step.choice.tile}\n"
    return {
        "before.tir": title + unscheduled(step.nest.counts).mod.script(),
        "after.tir": title + step.nest.schedule.mod.script(),
        "trace.py": title + str(step.nest.schedule.trace),
    }
