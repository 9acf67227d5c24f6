"""`build`: from a frozen graph to a folder that a device can run."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from qcompile import ir
from qcompile.codegen.emit import emit
from qcompile.codegen.microkernels import estimate
from qcompile.codegen.program import plan_program
from qcompile.codegen.targets import Target, find_target
from qcompile.errors import QCompileError
from qcompile.files import staged
from qcompile.passes import LoweringPass, Pass, run_passes
from qcompile.passes.lowering import pipeline
from qcompile.runtime import ModuleError, read_manifest


def build(
    graph: ir.Graph,
    target: str | Target = "host",
    out: str | Path = "build/model",
    passes: Sequence[LoweringPass] = (),
    dump_ir: str | Path | None = None,
    name: str = "model",
) -> Path:
    """Compile `graph` into the folder `out`, which is returned.

    `passes` run before the standard ones. `dump_ir` is a folder for the IR after each pass. `name`
    is in the C function that gives the model: `qc_get_NAME`.
    """
    if not isinstance(graph, ir.Graph):
        raise QCompileError(f"build takes what qcompile.freeze returns, not {type(graph).__name__}")
    if not re.fullmatch(r"[A-Za-z0-9_]+", name):
        raise QCompileError(f"a model's name may hold letters, digits and _ only, not {name!r}")
    cpu, folder = target if isinstance(target, Target) else find_target(target), Path(out)
    lowered = lower(graph, cpu, passes, dump_ir)
    with staged(folder) as draft:
        emit(plan_program(lowered, cpu), draft, name)
        _check_overwrites(draft, folder)
    return folder


def lower(
    graph: ir.Graph,
    target: Target,
    passes: Sequence[LoweringPass] = (),
    dump_ir: str | Path | None = None,
) -> ir.Graph:
    ir.verify(graph)
    stages = [("input", graph)]

    def keep(step: Pass[ir.Graph], result: ir.Graph) -> None:
        stages.append((step.name, result))

    try:
        steps = [*passes, *pipeline(partial(estimate, target=target))]
        return run_passes(graph, steps, keep if dump_ir else None)
    finally:
        if dump_ir:
            Path(dump_ir).mkdir(parents=True, exist_ok=True)
            for number, (name, stage) in enumerate(stages):
                (Path(dump_ir) / f"{number:02}-{name}.ir").write_text(f"{stage}\n")


def _check_overwrites(draft: Path, folder: Path) -> None:
    """Only an earlier build's files may be replaced."""
    if folder.is_file():
        raise QCompileError(f"{folder} is a file; choose another --out")
    try:
        if "architecture" in read_manifest(folder):
            return
    except ModuleError:
        pass
    if clashes := sorted(file.name for file in draft.iterdir() if (folder / file.name).exists()):
        raise QCompileError(
            f"{folder} is not a build, and building there would overwrite {', '.join(clashes)}"
        )
