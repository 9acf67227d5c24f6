"""`build`: from a frozen graph to a folder that a device can run."""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from qcompile import ir
from qcompile.codegen.emit import emit
from qcompile.codegen.interface import Interface, PyramidLevel
from qcompile.codegen.microkernels import estimate
from qcompile.codegen.program import plan_program
from qcompile.codegen.targets import Target, find_target
from qcompile.codegen.tuning import Tunings
from qcompile.common.files import staged
from qcompile.data import Preprocess
from qcompile.errors import QCompileError
from qcompile.passes import LoweringPass, Pass, arrange, run_passes
from qcompile.passes.checking import ResultChecker
from qcompile.passes.lowering import pipeline
from qcompile.runtime.loader import MANIFEST
from qcompile.tasks.detection import Detector

MOST_IMAGE_CHANNELS = 4


def build(
    graph: ir.Graph,
    target: str | Target = "host",
    out: str | Path = "build/model",
    passes: Sequence[LoweringPass] = (),
    *,
    dump_ir: str | Path | None = None,
    check_passes: bool = False,
    name: str = "model",
    static: bool = False,
    tunings: Tunings | None = None,
) -> Path:
    """Compile `graph` into the folder `out`, which is returned.

    `dump_ir` is a folder for the IR after each pass, and `check_passes` stops at the first that
    changes the result. `name` is in the C function that gives the model: `qc_get_NAME`. With
    `static`, the `run` program needs no library at all.
    """
    if not isinstance(graph, ir.Graph):
        raise QCompileError(f"build takes what qcompile.freeze returns, not {type(graph).__name__}")
    if not re.fullmatch(r"[A-Za-z0-9_]+", name):
        raise QCompileError(f"a model's name may hold letters, digits and _ only, not {name!r}")
    cpu, folder = target if isinstance(target, Target) else find_target(target), Path(out)
    if folder.is_file():
        raise QCompileError(f"{folder} is a file; choose another --out")
    lowered = lower(graph, cpu, passes, dump_ir, check_passes)
    earlier = _files_of_earlier_build(folder)
    with staged(folder) as draft:
        emit(
            plan_program(lowered, cpu, tunings or Tunings(), _interface(graph)), draft, name, static
        )
        written = {file.name for file in draft.iterdir()}
        if clashes := sorted(file for file in written - earlier if (folder / file).exists()):
            raise QCompileError(
                f"building in {folder} would overwrite {', '.join(clashes)}, which no build wrote"
            )
    for file in earlier - written:
        (folder / file).unlink()
    return folder


def lower(
    graph: ir.Graph,
    target: Target,
    passes: Sequence[LoweringPass] = (),
    dump_ir: str | Path | None = None,
    check_passes: bool = False,
) -> ir.Graph:
    ir.verify(graph)
    steps = arrange(pipeline(partial(estimate, target=target)), passes)
    stages, checker = [("input", graph)], ResultChecker(graph) if check_passes else None

    def observe(step: Pass[ir.Graph], result: ir.Graph) -> None:
        if dump_ir:
            stages.append((step.name, result))
        if checker:
            checker(result)

    try:
        return run_passes(graph, steps, observe)
    finally:
        if dump_ir:
            Path(dump_ir).mkdir(parents=True, exist_ok=True)
            for number, (name, stage) in enumerate(stages):
                (Path(dump_ir) / f"{number:02}-{name}.ir").write_text(f"{stage}\n", "utf-8")


def _interface(graph: ir.Graph) -> Interface:
    pyramid: tuple[PyramidLevel, ...] = ()
    if detector := Detector.stored_in(graph.metadata):
        detector.check(graph.input_shapes, graph.output_shapes)
        pyramid = tuple(map(PyramidLevel, detector.strides, map(np.array, detector.sizes)))
    return Interface(_pixel_values(graph), tuple(graph.metadata.get("classes", ())), pyramid)


def _pixel_values(graph: ir.Graph) -> ir.Array | None:
    """If the model takes one image, the input that each channel's every byte stands for."""
    shape, *others = graph.input_shapes
    if others or len(shape) != 3 or shape[0] > MOST_IMAGE_CHANNELS:
        return None
    scaled = np.arange(256, dtype=np.float32) / np.float32(255)
    return Preprocess.stored_in(graph.metadata)(np.tile(scaled, (1, shape[0], 1)))[0]


def _files_of_earlier_build(folder: Path) -> set[str]:
    """Only these may be replaced or removed."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        listed = {MANIFEST, *manifest["files"]} if "architecture" in manifest else set()
    except (OSError, ValueError, LookupError, TypeError):
        return set()
    return listed & {file.name for file in folder.iterdir()}
