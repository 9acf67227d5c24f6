"""`build`: from a frozen graph to a folder that a device can run."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from qcompile import ir
from qcompile.api.metadata import interface_of, with_metadata
from qcompile.api.placement import placed_build
from qcompile.codegen.emit.driver import Driver
from qcompile.codegen.emit.dump import dump_kernels as write_kernel_dumps
from qcompile.codegen.emit.files import emit
from qcompile.codegen.kernels.registry import ops_with_kernels
from qcompile.codegen.microkernels import estimate
from qcompile.codegen.planning import Preferences, estimated_ms, plan_steps
from qcompile.codegen.program import plan_program
from qcompile.codegen.schedules import ScheduleFunction
from qcompile.codegen.schedules.tunings import Tunings
from qcompile.codegen.targets import Target, find_target
from qcompile.data.preprocess import Statistic
from qcompile.errors import QCompileError
from qcompile.passes import LoweringPass, Pass, arrange, run_passes
from qcompile.passes.checking import ResultChecker
from qcompile.passes.lowering import pipeline


def build(
    graph: ir.Graph,
    target: str | Target = "host",
    out: str | Path = "build/model",
    passes: Sequence[LoweringPass] = (),
    *,
    os: str | None = None,
    optimize: str | None = None,
    float_abi: str | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    classes: Sequence[str] | None = None,
    dump_ir: str | Path | None = None,
    check_passes: bool = False,
    name: str = "model",
    static: bool = False,
    tunings: Tunings | str | Path | None = None,
    schedule: ScheduleFunction | None = None,
    dump_kernels: str | Path | None = None,
) -> Path:
    """Compile `graph` into the folder `out`, which is returned.

    `os` is linux, windows, macos or android. `optimize` is speed, or size, which keeps weights
    packed and plans for the least RAM; microcontrollers default to size. Their `float_abi` is
    hard, softfp or soft, as the firmware is compiled.

    `mean` and `std` say how pixels in [0, 1] become the model's input, and `classes` names its
    outputs. A graph from `train` has all three. A build that does not know its preprocessing
    takes ready floats only, and refuses photos and raw pixels.

    `dump_ir` is a folder for the IR after each pass, and `check_passes` stops at the first that
    changes the result. `name` is in the C function that gives the model: `qc_get_NAME`. With
    `static`, the `run` program needs no library at all.

    `tunings` are what `tune` returned, or the file that they were saved in. `schedule` is called as
    `schedule(tvm_schedule, layer)` for each convolution, in place of the default one.
    `dump_kernels` is a folder for each kernel's TIR, schedule and assembly.
    """
    if not isinstance(graph, ir.Graph):
        raise QCompileError(f"build takes what qcompile.freeze returns, not {type(graph).__name__}")
    if not re.fullmatch(r"[A-Za-z0-9_]+", name):
        raise QCompileError(f"a model's name may hold letters, digits and _ only, not {name!r}")
    cpu, folder = find_target(target, os, optimize, float_abi), Path(out)
    graph = with_metadata(graph, mean, std, classes)
    interface = interface_of(graph)
    tuned = Tunings.load(tunings) if isinstance(tunings, str | Path) else tunings
    with placed_build(folder) as draft:
        lowered = lower(graph, cpu, passes, dump_ir, check_passes)
        program = plan_program(lowered, cpu, Preferences(tuned, schedule), interface)
        if dump_kernels:
            write_kernel_dumps(program, Path(dump_kernels))
        emit(program, draft, name, static)
    return folder


def estimate_ms(graph: ir.Graph, target: str | Target = "host") -> float:
    """The cost model's time for one sample on one thread of a typical core of the target."""
    cpu = find_target(target)
    return estimated_ms(
        [link for step in plan_steps(lower(graph, cpu), cpu) for link in step.chain]
    )


def estimate_bytes(graph: ir.Graph, target: str | Target = "host") -> int:
    """The `weight_bytes` that a build would have, found without compiling it."""
    cpu = find_target(target)
    program = plan_program(lower(graph, cpu), cpu, interface=interface_of(graph))
    return len(Driver(program, "model").constants)


def lower(
    graph: ir.Graph,
    target: Target,
    passes: Sequence[LoweringPass] = (),
    dump_ir: str | Path | None = None,
    check_passes: bool = False,
) -> ir.Graph:
    """The graph after the standard lowering passes, with `passes` among them."""
    ir.verify(graph)
    standard = pipeline(partial(estimate, target=target), ops_with_kernels(), target.isa.has_fpu)
    steps = arrange(standard, passes)
    stages, checker = [("input", graph)], ResultChecker(graph) if check_passes else None

    def observe(step: Pass[ir.Graph], result: ir.Graph) -> None:
        if dump_ir:
            stages.append((step.name, result))
        if checker and isinstance(step, LoweringPass):
            checker(result, step.tolerance)

    try:
        return run_passes(graph, steps, observe)
    finally:
        if dump_ir:
            Path(dump_ir).mkdir(parents=True, exist_ok=True)
            for number, (name, stage) in enumerate(stages):
                (Path(dump_ir) / f"{number:02}-{name}.ir").write_text(f"{stage}\n", "utf-8")
