"""A lowered graph as kernels and the memory that they work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from qcompile.codegen.kernels import write_kernel
from qcompile.codegen.kernels.tiling import Tiling
from qcompile.codegen.memory import plan_arena
from qcompile.codegen.operands import Buffer, Operand
from qcompile.codegen.steps import Step, plan_steps
from qcompile.codegen.targets import Target
from qcompile.errors import QCompileError
from qcompile.ir import Graph

WORK_PER_THREAD = 8_000
"""Vector instructions, a microsecond or two: less is done before another thread could start."""
MOST_BYTES = 2**31 - 1
"""Kernels index with 32 bits."""


@dataclass(frozen=True)
class Call:
    """One step's use of a kernel."""

    step: Step
    function: int  # steps of the same shape share one
    operands: tuple[Operand, ...]
    tasks: int

    @property
    def most_threads(self) -> int:
        kernel = self.step.microkernel
        work = kernel.cost() if kernel else 8 * self.step.head.type.pixels * self.step.blocks
        return max(1, min(self.tasks, int(work // WORK_PER_THREAD)))


@dataclass(frozen=True)
class Program:
    graph: Graph
    target: Target
    calls: list[Call]
    functions: list[Any]
    offsets: dict[Buffer, int]
    arena_bytes: int


def plan_program(
    graph: Graph, target: Target, tuned: Callable[[Step], Tiling | None] = lambda step: None
) -> Program:
    steps = plan_steps(graph, target)
    offsets, arena_bytes = plan_arena(steps)
    kernels = [step.microkernel for step in steps if step.microkernel]
    needed = arena_bytes + sum(kernel.weights.unpacked_bytes for kernel in kernels)
    if needed > MOST_BYTES:
        raise QCompileError(f"the model needs {needed / 2**30:.1f} GiB of memory; the limit is 2")
    calls, functions = [], _Distinct()
    for step in steps:
        k = write_kernel(step, tuned(step))
        calls.append(Call(step, functions.number(k.finish()), tuple(k.pointers), k.task_count))
    return Program(graph, target, calls, functions.all, offsets, arena_bytes)


class _Distinct:
    def __init__(self) -> None:
        self.all: list[Any] = []
        self._by_hash: dict[int, list[int]] = {}

    def number(self, function: Any) -> int:
        similar = self._by_hash.setdefault(tvm_ffi.structural_hash(function), [])
        for number in similar:
            if tvm_ffi.structural_equal(self.all[number], function):
                return number
        similar.append(len(self.all))
        self.all.append(function)
        return similar[-1]


def compile_functions(functions: Sequence[Any], names: Sequence[str], target: Target) -> Any:
    """A TVM module of plain C functions, which need nothing of TVM's runtime."""
    llvm = tvm.target.Target(target.llvm)
    named = {n: f.with_attr("global_symbol", n) for n, f in zip(names, functions, strict=True)}
    lower = tvm.transform.Sequential([tirx.transform.BindTarget(llvm), tirx.transform.UnrollLoop()])
    return tvm.get_global_func("target.build.llvm")(lower(tvm.IRModule(named)), llvm)
