"""The commands that execute a model: `run`, `eval`, `verify` and `bench`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qcompile.cli.common import (
    AsJson,
    Build,
    Mean,
    Plugins,
    RunOrBuild,
    Std,
    Threads,
    is_build,
    print_figures,
    print_table,
)
from qcompile.errors import QCompileError
from qcompile.runtime import read_manifest


def run(
    build: Build,
    inputs: Annotated[
        list[Path],
        Argument(metavar="INPUT...", help="Images, or .npy arrays that are ready for the model."),
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE|DIR",
            help="Save outputs or boxes as FILE.npy, several outputs as FILE.npz, a mask as "
            "FILE.png, or each photo's boxes or mask in a folder.",
        ),
    ] = None,
    draw: Annotated[
        Path | None, Option(metavar="FILE.png|DIR", help="Draw the boxes or the mask on the photo.")
    ] = None,
    min_score: Annotated[float, Option(min=0.001, max=0.999, help="Of a detector's boxes.")] = 0.5,
    mean: Mean = None,
    std: Std = None,
    threads: Threads = 1,
) -> None:
    """Run a build on files, and print each sample's likeliest classes, boxes or regions."""
    from qcompile.api.execution import open_build
    from qcompile.api.prediction import run_files
    from qcompile.data.preprocess import with_statistics
    from qcompile.tasks import ModelInfo, task_of

    module = open_build(build, threads)
    model = ModelInfo.of(module)
    task = task_of(replace(model, metadata=with_statistics(model.metadata, mean, std)))
    for line in run_files(module, task, inputs, out, draw, min_score):
        print(line)


def eval(
    folder: RunOrBuild,
    data: Annotated[str, Option(help="A built-in name, a path or a factory.")],
    mean: Mean = None,
    std: Std = None,
    ignore_label: Annotated[
        int | None, Option(min=0, max=255, help="The value in masks that means unlabelled.")
    ] = None,
    threads: Threads = 1,
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Score a run's frozen model, or a build, on a data set's test split."""
    from qcompile.api.evaluation import data_for, evaluate
    from qcompile.api.execution import open_build
    from qcompile.api.runs import Run
    from qcompile.tasks import ModelInfo

    model = open_build(folder, threads) if is_build(folder) else Run(folder).graph()
    labelled = data_for(ModelInfo.of(model), data, mean, std, ignore_label)
    print_figures(evaluate(model, labelled, threads), as_json)


def verify(
    build: Build,
    samples: Annotated[int, Option(min=1, help="Random inputs to try.")] = 4,
    plugins: Plugins = None,
) -> None:
    """Check every tensor of a build against the interpreter."""
    from qcompile.api import verification

    result = verification.verify(build, samples=samples)

    def verdict(check: verification.TensorCheck) -> str:
        if check.wrong:
            return f"WRONG in {check.wrong:,} of {check.size:,} values"
        if check.near_ties:
            return (
                f"exact but for {check.near_ties} of {check.size:,} within rounding of a threshold"
            )
        return f"within {check.largest_error:.1e}" if check.largest_error else "exact"

    print_table(
        ["tensor", "type", "result"], ([c.label, c.type, verdict(c)] for c in result.tensors)
    )
    print(
        f"end to end: largest difference {result.largest_output_error:.1e}, "
        f"same class on {result.same_top1:.0%} of {samples} samples"
    )
    if not result.passed:
        raise QCompileError("the build disagrees with the interpreter")
    integers = sum(check.integer for check in result.tensors)
    print(f"verified: {integers} integer tensors exact, and floats equal to rounding")


def bench(
    build: Build,
    threads: Threads = 1,
    seconds: Annotated[float, Option(min=0.001, max=3600, help="How long to keep timing.")] = 2,
    profile: Annotated[bool, Option("--profile", help="Time each kernel too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time one sample."""
    from qcompile.api import profiling
    from qcompile.api.emulators import is_foreign
    from qcompile.api.execution import Runner

    manifest = read_manifest(build)
    if is_foreign(manifest) and (profile or manifest["os"] != "web"):
        has_clock = manifest["os"] != "bare-metal"
        remedy = f"use: ./{manifest['program']} --time 2" if has_clock else "time qc_run"
        raise QCompileError(
            f"an emulator says nothing about speed; on the {manifest['target']} device, {remedy}"
        )
    timing = (
        profiling.profile(build, threads, seconds)
        if profile
        else Runner(build, threads).time(seconds)
    )
    if profile and as_json:
        print(json.dumps(timing))
        return
    if profile:
        headings = ["layer", "ops", "kernel", ">ms", ">GMAC/s", ">of peak"]
        print_table(headings, map(_profile_row, timing["steps"]))
    print_figures({key: timing[key] for key in ("min_ms", "median_ms")}, as_json)


def _profile_row(step: dict[str, Any]) -> list[object]:
    rates = [round(step["gmacs"]), f"{step['of_peak']:.0%}"] if "name" in step else ["", ""]
    return [
        step.get("name", ""),
        step["ops"],
        step.get("kernel", ""),
        f"{step['min_ms']:.4f}",
        *rates,
    ]
