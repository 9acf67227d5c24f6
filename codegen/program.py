"""A lowered graph as kernels and the memory that they work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from qcompile.codegen.interface import Interface
from qcompile.codegen.kernels import write_kernel
from qcompile.codegen.kernels.pixelwise import ingest_pixels
from qcompile.codegen.kernels.tiling import Tiling, candidates, visits_once
from qcompile.codegen.layout import round_up
from qcompile.codegen.memory import ALIGNMENT, plan_arena, write_in_place
from qcompile.codegen.operands import Buffer, Operand, Scratch
from qcompile.codegen.steps import Step, plan_steps
from qcompile.codegen.targets import Target
from qcompile.codegen.tir import Builder
from qcompile.errors import QCompileError
from qcompile.ir import Graph

WORK_PER_THREAD = 8_000
"""Vector instructions, a microsecond or two: less is done before another thread could start."""
MOST_BYTES = 2**31 - 1
"""Kernels index with 32 bits."""
BYTES_PER_INSTRUCTION, MOST_SAMPLES_AT_ONCE = 0.5, 8


@dataclass(frozen=True)
class Call:
    """One step's use of a kernel."""

    step: Step
    function: int  # steps of the same shape share one
    operands: tuple[Operand, ...]
    tasks: int
    tasks_per_turn: int

    @property
    def scratch(self) -> tuple[dict[Operand, int], int]:
        """The offset of each operand that lies in a thread's own memory, and their size."""
        offsets: dict[Operand, int] = {}
        size = 0
        for operand in self.operands:
            if isinstance(operand, Scratch) or (
                isinstance(operand, Buffer) and operand.layout.ring
            ):
                offsets[operand] = size
                nbytes = (operand.layout if isinstance(operand, Buffer) else operand).nbytes
                size += round_up(nbytes, ALIGNMENT)
        return offsets, size

    @property
    def most_threads(self) -> int:
        kernel = self.step.microkernel
        work = kernel.cost() if kernel else 8 * self.step.head.type.pixels * self.step.blocks
        return max(1, min(self.tasks, int(work // WORK_PER_THREAD)))


@dataclass(frozen=True)
class Program:
    graph: Graph
    target: Target
    interface: Interface
    calls: list[Call]
    pixel_call: Call | None  # what replaces the first call when the input is an image's bytes
    functions: list[Any]
    offsets: dict[Buffer, int]
    arena_bytes: int

    @property
    def scratch_bytes(self) -> int:
        """What each thread needs for itself."""
        return max(call.scratch[1] for call in self.calls)

    @property
    def samples_at_once(self) -> int:
        """More than one where fetching the weights would take as long as using them."""
        kernels = [call.step.microkernel for call in self.calls if call.step.microkernel]
        streamed = sum(k.weights.unpacked_bytes for k in kernels if k.streams_weights)
        if streamed < BYTES_PER_INSTRUCTION * sum(kernel.cost() for kernel in kernels):
            return 1
        return max(1, min(MOST_SAMPLES_AT_ONCE, streamed // self.arena_bytes))


def plan_program(
    graph: Graph,
    target: Target,
    tuned: Callable[[Step], Tiling | None] = lambda step: None,
    interface: Interface | None = None,
) -> Program:
    interface = interface or Interface()
    steps = plan_steps(graph, target)
    tilings = {step: tuned(step) or candidates(step)[0] for step in steps if step.microkernel}
    write_in_place(steps, [step for step in tilings if visits_once(step, tilings[step])])
    offsets, arena_bytes = plan_arena(steps)
    kernels = [step.microkernel for step in steps if step.microkernel]
    needed = arena_bytes + sum(kernel.weights.unpacked_bytes for kernel in kernels)
    if needed > MOST_BYTES:
        raise QCompileError(f"the model needs {needed / 2**30:.1f} GiB of memory; the limit is 2")
    functions = _Distinct()

    def call(step: Step, k: Builder) -> Call:
        function = functions.number(k.finish())
        return Call(step, function, tuple(k.pointers), k.task_count, k.tasks_per_turn)

    calls, pixel_call = [call(step, write_kernel(step, tilings.get(step))) for step in steps], None
    if (values := interface.pixel_values) is not None and steps[0].head is graph.inputs[0]:
        ingest_pixels(k := Builder(), steps[0], values)
        pixel_call = call(steps[0], k)
    return Program(graph, target, interface, calls, pixel_call, functions.all, offsets, arena_bytes)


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
