"""Decides everything about a lowered graph that comes before its kernels are written."""

from dataclasses import dataclass

from qcompile.codegen.kernels.writing import makes_rows, takes_epilogue
from qcompile.codegen.microkernels import Choice, Microkernel
from qcompile.codegen.microkernels.choice import fastest_choice
from qcompile.codegen.plan.buffers import assign_buffers
from qcompile.codegen.plan.chains import chain_steps, size_ring
from qcompile.codegen.plan.fusion import fuse
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.schedules.standard import ScheduleFunction, default_schedule, schedule_layer
from qcompile.codegen.schedules.tunings import Tunings
from qcompile.codegen.targets import Target
from qcompile.ir import Graph, Node, ops
from qcompile.ir.ops.attention import multiplications

INSTRUCTIONS_PER_BLOCK = 10  # of a step that is not a convolution, for each vector that it reads
PRODUCTS_SHARE = 0.8  # of the time of attention


@dataclass(frozen=True)
class Preferences:
    """What takes the place of the cost model's choices."""

    tunings: Tunings | None = None
    schedule: ScheduleFunction | None = None  # for every layer, tuned or not


def plan_steps(graph: Graph, target: Target, tunings: Tunings | None = None) -> list[Step]:
    """The graph's steps, with their microkernels and buffers, but not yet their loops."""

    def choose(nodes: list[Node], kernels: list[Microkernel]) -> Choice | None:
        tuning = tunings.find(nodes, kernels) if tunings else None
        return tuning.choice_among(kernels) if tuning else fastest_choice(kernels)

    steps = assign_buffers(fuse(graph, target.isa, takes_epilogue, choose))
    return chain_steps(steps, makes_rows)


def schedule_steps(steps: list[Step], preferences: Preferences) -> None:
    """Give every convolution its loops."""
    for step in steps:
        for link in step.chain:
            if link.choice:
                tunings = preferences.tunings
                tuning = tunings.find(link.nodes, [link.choice.kernel]) if tunings else None
                function = preferences.schedule or (tuning.apply if tuning else default_schedule)
                link.nest = schedule_layer(
                    link.choice, function, link is not step, bool(link.producer)
                )
            if link.producer:
                size_ring(link)


def estimated_cycles(step: Step) -> float:
    """The cost model's time for one step, without the steps that are chained into it."""
    if step.choice:
        return step.choice.cycles
    if not step.source and isinstance(step.head.op, ops.Attention | ops.MatMul):
        return step.isa.core.cycles(multiplications(step.head) / step.isa.lanes) / PRODUCTS_SHARE
    tensors = [step.head.type, *(node.type for node in step.head.inputs)]
    values = max(tensor.pixels * tensor.channels for tensor in tensors)
    return step.isa.core.cycles(others=values / step.isa.lanes * INSTRUCTIONS_PER_BLOCK)


def estimated_ms(steps: list[Step]) -> float:
    """The cost model's time for these steps on one thread."""
    return sum(estimated_cycles(step) / step.isa.core.gigahertz for step in steps) / 1e6
