"""Reads the ARM inner loops' assembly. Cycles are llvm-mca's estimates; no board measured them."""

import argparse
import re
import subprocess

import torch
from networks import frozen
from records import update_record
from torch import nn

from qcompile.api.building import lower
from qcompile.codegen.kernels import write_kernel
from qcompile.codegen.kernels.tiling import candidates
from qcompile.codegen.program import compile_functions
from qcompile.codegen.steps import plan_steps
from qcompile.codegen.targets import find_target

CORES = ("cortex-a53", "cortex-a72", "cortex-a76")
# The method and target that choose each loop, its multiplying instruction, and that one's MACs.
LOOPS = {
    "binary": ("xnor", "arm", "cnt", 128),
    "int8": ("int8", "arm", "smlal", 4),
    "int8, dot product": ("int8", "arm-dotprod", "sdot", 16),
    "float": ("bwn", "arm", "fmla", 4),
}
MEMORY = ("ld", "st", "prfm")


def inner_loop(method: str, target_name: str, multiply: str) -> list[str]:
    """The instructions of the innermost loop of a 28x28x128 layer."""
    target, model = find_target(target_name), nn.Sequential(nn.Conv2d(128, 128, 3, padding=1))
    graph = lower(frozen(model, torch.randn(1, 128, 28, 28), method, ()), target)
    (step,) = (step for step in plan_steps(graph, target) if step.microkernel)
    function = write_kernel(step, candidates(step)[0]).finish()
    assembly = compile_functions([function], ["layer"], target).inspect_source("asm")
    loops = re.findall(r"^(\.LBB\w+):\n((?:(?!\.LBB\w+:).*\n)*?\t\S+\t.*\1\n)", assembly, re.M)
    body = max((body for _, body in loops), key=lambda body: body.count(f"\t{multiply}"))
    return [line.strip() for line in body.splitlines() if re.match(r"\t[a-z]", line)]


def cycles(tool: str, core: str, loop: list[str]) -> float:
    command = [tool, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="from Debian's llvm-19")
    tool = parser.parse_args().mca
    for name, (method, target, multiply, macs) in LOOPS.items():
        loop = inner_loop(method, target, multiply)
        thousands = macs * sum(line.startswith(multiply) for line in loop) / 1024
        vector = [line for line in loop if re.search(r"\b[vqd]\d", line)]
        figures = {
            "instructions": round(sum(not x.startswith(MEMORY) for x in vector) / thousands, 1),
            "spills": sum("[sp" in line for line in loop),
            **{
                core: round(cycles(tool, core, loop) / thousands, 1)
                for core in (CORES if target == "arm" else CORES[-1:])
            },
        }
        update_record("arm", name, figures)
        print(name, figures)


if __name__ == "__main__":
    main()
