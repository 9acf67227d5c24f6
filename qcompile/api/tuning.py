"""Searches for each convolution's best tile by timing whole builds on this machine.

A layer is timed in its place, with the caches as its neighbours leave them, and every build tries
a new tile for all layers at once.
"""

import logging
import tempfile
import time
from collections import defaultdict
from itertools import count
from pathlib import Path

from qcompile import ir
from qcompile.api.execution import Runner
from qcompile.api.verification import verify
from qcompile.codegen.emit import emit
from qcompile.codegen.kernels.tiling import candidates
from qcompile.codegen.program import Program, plan_program
from qcompile.codegen.steps import plan_steps
from qcompile.codegen.targets import Target, runs_here
from qcompile.codegen.tuning import Tunings, workload
from qcompile.errors import QCompileError

log = logging.getLogger(__name__)

TIMING_SECONDS = 0.3
LEAST_GAIN = 0.02  # less may be noise


def tune(lowered: ir.Graph, target: Target, seconds: float, known: Tunings) -> Tunings:
    """`known`, improved by about `seconds` of search."""
    if not runs_here(target.architecture, target.features):
        raise QCompileError(f"tuning times the build, and this machine cannot run {target.name}")
    deadline = time.monotonic() + seconds
    untried = {
        workload(step): list(dict.fromkeys(filter(None, [known(step), *candidates(step)])))
        for step in plan_steps(lowered, target)
        if step.microkernel
    }
    best, first_total = dict(known.tilings), 0.0
    times: dict[str, float] = {}
    for trial in count():
        tried = {key: tilings[trial] for key, tilings in untried.items() if tilings[trial:]}
        if not tried or (trial > 1 and time.monotonic() > deadline):
            break
        measured = _measure(plan_program(lowered, target, Tunings(best | tried)))
        first_total = first_total or sum(measured.values())
        for key, tiling in tried.items():
            if key not in times or measured[key] < (1 - LEAST_GAIN) * times[key]:
                best[key], times[key] = tiling, measured[key]
    log.info(
        "tuned in %d trials: convolutions take %.3f ms, from %.3f",
        trial,
        sum(times.values()),
        first_total,
    )
    return Tunings(best)


def _measure(program: Program) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "build"
        emit(program, folder, "model")
        if not verify(folder, samples=1).passed:
            raise QCompileError("a candidate schedule disagrees with the interpreter")
        step_ms = Runner(folder).time(TIMING_SECONDS, profile=True)["step_ms"]
    totals: dict[str, float] = defaultdict(float)
    for call, ms in zip(program.calls, step_ms, strict=True):
        if call.step.microkernel:
            totals[workload(call.step)] += ms
    return totals
