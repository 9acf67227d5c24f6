"""The commands that execute a model: `run`, `eval`, `verify` and `bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qcompile.cli.common import (
    AsJson,
    Build,
    Mean,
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
        Path | None, Option(metavar="FILE.npy", help="Save the output; FILE.npz for several.")
    ] = None,
    draw: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw a detector's boxes on the photo.")
    ] = None,
    min_score: Annotated[float, Option(min=0.001, max=0.999, help="Of a detector's boxes.")] = 0.5,
    mean: Mean = None,
    std: Std = None,
    threads: Threads = 1,
) -> None:
    """Run a build on files, and print each sample's likeliest classes, or its boxes."""
    from qcompile.api import prediction
    from qcompile.api.execution import open_build
    from qcompile.data.preprocess import with_statistics

    module = open_build(build, threads)
    metadata = with_statistics(module.manifest["metadata"], mean, std)
    if "detector" in metadata and all(path.suffix.lower() != ".npy" for path in inputs):
        for line in prediction.detect(module, metadata, inputs, min_score, out, draw):
            print(line)
        return
    if draw:
        raise QCompileError("--draw needs a detector and a photo")
    labels, arrays = prediction.read_inputs(inputs, module.input_shapes, metadata)
    result = module(*arrays)
    outputs = result if isinstance(result, tuple) else (result,)
    if out:
        prediction.save_outputs(outputs, out, inputs)
    for label, *sample in zip(labels, *outputs, strict=True):
        print(f"{label}: {prediction.describe(sample, metadata)}")


def eval(
    folder: RunOrBuild,
    data: Annotated[str, Option(help="A built-in name, a path or a factory.")],
    mean: Mean = None,
    std: Std = None,
    threads: Threads = 1,
    as_json: AsJson = False,
) -> None:
    """Score a run's frozen model, or a build, on a data set's test split."""
    from qcompile.api.evaluation import Predict, evaluate
    from qcompile.api.execution import open_build
    from qcompile.api.runs import Run

    model: Predict
    if is_build(folder):
        module = open_build(folder, threads)
        model, shapes, metadata = module, module.input_shapes, module.manifest["metadata"]
    else:
        graph = Run(folder).graph()
        model, shapes, metadata = graph, list(graph.input_shapes), graph.metadata
    metrics = evaluate(model, shapes[0], metadata, data, mean, std)
    print_figures(metrics, as_json)


def verify(
    build: Build, samples: Annotated[int, Option(min=1, help="Random inputs to try.")] = 4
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
    from qcompile.api.execution import Runner, is_foreign

    manifest = read_manifest(build)
    if is_foreign(manifest):
        raise QCompileError(
            f"an emulator says nothing about speed; on the {manifest['target']} device, "
            "time the build with: ./run --time 2"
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
