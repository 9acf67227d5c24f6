"""A lowered graph as kernels and the memory that they work on."""

from dataclasses import dataclass
from typing import Any

import tvm_ffi

from qcompile.codegen.interface import Interface
from qcompile.codegen.kernels.writing import write_kernel
from qcompile.codegen.microkernels import Choice
from qcompile.codegen.plan.memory import ALIGNMENT, plan_arena, write_in_place
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.planning import Preferences, estimated_cycles, plan_steps, schedule_steps
from qcompile.codegen.schedules.standard import streams_weights
from qcompile.codegen.storage.operands import Buffer, Operand, Scratch, Weights
from qcompile.codegen.targets import Target
from qcompile.codegen.tir import Builder
from qcompile.common.integers import round_up
from qcompile.errors import QCompileError
from qcompile.ir import Graph

CYCLES_PER_THREAD = 4_000
"""A microsecond or two: less work is done before another thread could start."""
MOST_BYTES = 2**31 - 1
"""Kernels index with 32 bits."""
MOST_SAMPLES_AT_ONCE = 8
LEAST_FETCHING_SHARE = 0.1


@dataclass(frozen=True)
class Call:
    """One use of a kernel."""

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
            is_ring = isinstance(operand, Buffer) and operand.layout.ring
            if isinstance(operand, Buffer | Scratch) and (is_ring or isinstance(operand, Scratch)):
                offsets[operand] = size
                nbytes = (operand.layout if isinstance(operand, Buffer) else operand).nbytes
                size += round_up(nbytes, ALIGNMENT)
        return offsets, size

    @property
    def most_threads(self) -> int:
        cycles = sum(map(estimated_cycles, self.step.chain))
        return max(1, min(self.tasks, int(cycles // CYCLES_PER_THREAD)))


@dataclass(frozen=True)
class Program:
    graph: Graph
    target: Target
    interface: Interface
    calls: list[Call]
    pixel_call: Call | None  # what replaces the first call when the input is an image's bytes
    setups: dict[Weights, Call]  # for the weights that are made at load
    functions: list[Any]
    offsets: dict[Buffer, int]
    arena_bytes: int

    @property
    def scratch_bytes(self) -> int:
        """What each thread needs for itself."""
        return max(call.scratch[1] for call in self.calls)

    @property
    def samples_at_once(self) -> int:
        """More than one where fetching the weights takes a good share of the time."""
        if self.target.isa.for_size or not self.target.platform.is_hosted:
            return 1
        choices = _choices([call.step for call in self.calls])
        streamed = sum(
            c.weight_bytes for c in choices if streams_weights(c) and not c.kernel.input_stage
        )
        fetching = streamed / self.target.isa.core.far_bytes_per_cycle
        if fetching <= LEAST_FETCHING_SHARE * sum(choice.cycles for choice in choices):
            return 1
        return max(1, min(MOST_SAMPLES_AT_ONCE, streamed // self.arena_bytes))


def plan_program(
    graph: Graph,
    target: Target,
    preferences: Preferences | None = None,
    interface: Interface | None = None,
) -> Program:
    preferences, interface = preferences or Preferences(), interface or Interface()
    steps = plan_steps(graph, target, preferences.tunings)
    write_in_place(steps)
    offsets, arena_bytes = plan_arena(steps)
    needed = arena_bytes + sum(choice.weight_bytes for choice in _choices(steps))
    if needed > MOST_BYTES:
        raise QCompileError(f"the model needs {needed / 2**30:.1f} GiB of memory; the limit is 2")
    schedule_steps(steps, preferences)
    functions = _DistinctFunctions()

    def call(step: Step, k: Builder) -> Call:
        function = functions.number(k.finish())
        return Call(step, function, tuple(k.pointers), k.task_count, k.tasks_per_turn)

    calls, pixel_call, setups = [call(step, write_kernel(step)) for step in steps], None, {}
    if interface.pixel_values is not None and steps[0].chain[0].head is graph.inputs[0]:
        steps[0].chain[0].pixel_values = interface.pixel_values
        pixel_call = call(steps[0], write_kernel(steps[0]))
    for link in (link for step in steps for link in step.chain):
        if link.choice and link.choice.kernel.weights.made_bytes is not None:
            link.choice.kernel.make_weights(k := Builder())
            setups[link.choice.kernel.weights] = call(link, k)
    return Program(
        graph, target, interface, calls, pixel_call, setups, functions.all, offsets, arena_bytes
    )


def _choices(steps: list[Step]) -> list[Choice]:
    return [link.choice for step in steps for link in step.chain if link.choice]


class _DistinctFunctions:
    def __init__(self) -> None:
        self.all: list[Any] = []
        self._by_hash: dict[int, list[int]] = {}

    def number(self, function: Any) -> int:
        """Its place in `all`, to which it is added unless an equal one is there."""
        similar = self._by_hash.setdefault(tvm_ffi.structural_hash(function), [])
        for number in similar:
            if tvm_ffi.structural_equal(self.all[number], function):
                return number
        similar.append(len(self.all))
        self.all.append(function)
        return similar[-1]
