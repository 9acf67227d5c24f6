"""`tune`: searches each convolution's kernels, tiles and schedules by timing real builds.

A layer is timed in its place, with the caches as its neighbours leave them, and every build tries
something new for many layers at once.
"""

import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from qcompile import ir
from qcompile.api.building import lower
from qcompile.api.execution import Runner
from qcompile.api.verification import verify
from qcompile.codegen.emit.files import emit
from qcompile.codegen.microkernels import Choice
from qcompile.codegen.microkernels.choice import choices_for
from qcompile.codegen.plan.fusion import kernels_for
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.planning import Preferences, plan_steps
from qcompile.codegen.program import plan_program
from qcompile.codegen.schedules.standard import (
    STANDARD_SCHEDULES,
    ScheduleFunction,
    default_schedule,
    schedule_layer,
)
from qcompile.codegen.schedules.tunings import Tuning, Tunings, operands, trace_as_json, workload
from qcompile.codegen.targets import Target, find_target, runs_here
from qcompile.errors import QCompileError
from qcompile.passes import LoweringPass
from qcompile.runtime.loader import host_system

log = logging.getLogger(__name__)

TIMING_SECONDS = 0.3
LEAST_GAIN = 0.02  # less may be noise
MOST_ESTIMATED_LOSS = 2  # what the cost model thinks so many times slower is not tried

Timings = list[tuple[set[ir.Node], float]]
"""Each step's layers, and its milliseconds."""


@dataclass
class _Search:
    """The search for all layers of one workload and one kind of operands."""

    workload: str
    untried: Iterator[Tuning]
    place_in_chain: int
    timed_layers: set[ir.Node] = field(default_factory=set)  # with those chained to them

    def time_in(self, timings: Timings) -> float:
        return sum(ms for layers, ms in timings if layers & self.timed_layers)


def tune(
    graph: ir.Graph,
    target: str | Target = "host",
    seconds: float = 60,
    known: Tunings | None = None,
    passes: Sequence[LoweringPass] = (),
) -> Tunings:
    """The `known` tunings, improved by about `seconds` of search. `build` takes the result.

    Every candidate is verified before it is timed, so this machine must be able to run `target`.
    """
    machine, best = find_target(target), known or Tunings()
    is_native = runs_here(machine.isa.architecture.name, machine.isa.features)
    if not is_native or machine.platform.name != host_system():
        raise QCompileError(f"tuning times the build, and this machine cannot run {machine.name}")
    deadline, lowered = time.monotonic() + seconds, lower(graph, machine, passes)
    searches = _searches(lowered, plan_steps(lowered, machine, best), best)
    for search in searches:  # the starting point, stated in full
        best = best.with_tuning(search.workload, next(search.untried))
    timings = first = _measure(lowered, machine, best)
    least = [search.time_in(timings) for search in searches]

    # Layers of one chain share a time, so they take turns.
    places = 1 + max((search.place_in_chain for search in searches), default=0)
    idle_turns = 0
    for turn in count():
        if idle_turns == places or (turn and time.monotonic() > deadline):
            break
        due = (n for n, search in enumerate(searches) if search.place_in_chain == turn % places)
        tried = {n: tuning for n in due if (tuning := next(searches[n].untried, None))}
        idle_turns = 0 if tried else idle_turns + 1
        if not tried:
            continue
        candidate = best
        for number, tuning in tried.items():
            candidate = candidate.with_tuning(searches[number].workload, tuning)
        timings = _measure(lowered, machine, candidate)
        for number, tuning in tried.items():
            winner = searches[number]
            if winner.time_in(timings) < (1 - LEAST_GAIN) * least[number]:
                best = best.with_tuning(winner.workload, tuning)
                for other, search in enumerate(searches):
                    if search.timed_layers & winner.timed_layers:
                        least[other] = min(least[other], search.time_in(timings))
    before, after = (sum(ms for _, ms in t) for t in (first, _measure(lowered, machine, best)))
    log.info("tuned in %d turns: the model takes %.3f ms, from %.3f", turn, after, before)
    return best


def _searches(lowered: ir.Graph, steps: list[Step], known: Tunings) -> list[_Search]:
    searches: dict[tuple[str, str], _Search] = {}
    users = lowered.users()
    for step in steps:
        layers = [link for link in step.chain if link.choice]
        for place, layer in enumerate(layers):
            key = workload(layer.nodes, layer.isa), operands(layer.head)
            untried = _candidates(layer, users[layer.head], known, is_producer=layer is not step)
            search = searches.setdefault(key, _Search(key[0], untried, place))
            search.timed_layers.update(link.head for link in layers)
    return list(searches.values())


def _candidates(
    step: Step, users: list[ir.Node], known: Tunings, is_producer: bool
) -> Iterator[Tuning]:
    """What the step has now; then each kernel's best tile, each schedule, and the other tiles."""
    assert step.choice

    def tuning(choice: Choice, schedule: ScheduleFunction) -> Tuning:
        nest = schedule_layer(choice, schedule, is_producer, bool(step.producer))
        trace = trace_as_json(nest.schedule)
        return Tuning(choice.kernel.name, choice.tile, trace, operands(step.head))

    stored = known.find(step.nodes, [step.choice.kernel])
    seen = [tuning(step.choice, stored.apply if stored else default_schedule)]
    yield seen[0]
    by_kernel = [choices_for(kernel) for kernel in kernels_for(step, users)]
    bests = sorted((choices[0] for choices in by_kernel), key=lambda choice: choice.cycles)
    others = sorted((c for choices in by_kernel for c in choices[1:]), key=lambda c: c.cycles)
    for choice, schedule in (
        *((choice, default_schedule) for choice in bests),
        *((step.choice, schedule) for schedule in STANDARD_SCHEDULES),
        *((choice, default_schedule) for choice in others),
    ):
        is_hopeful = choice.cycles <= MOST_ESTIMATED_LOSS * bests[0].cycles
        if is_hopeful and (candidate := tuning(choice, schedule)) not in seen:
            seen.append(candidate)
            yield candidate


def _measure(lowered: ir.Graph, target: Target, tunings: Tunings) -> Timings:
    program = plan_program(lowered, target, Preferences(tunings))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "build"
        emit(program, folder, "model")
        if not verify(folder, samples=1).passed:
            raise QCompileError("a candidate schedule disagrees with the interpreter")
        step_ms = Runner(folder).time(TIMING_SECONDS, profile=True)["step_ms"]
    layers = ({link.head for link in call.step.chain} for call in program.calls)
    return list(zip(layers, step_ms, strict=True))
