"""The `build`, `export` and `inspect` commands."""

import json
import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from qcompile.cli.common import (
    AsJson,
    Classes,
    Mean,
    Passes,
    Plugins,
    RunOrBuild,
    Std,
    is_build,
    print_table,
    read_classes,
)
from qcompile.codegen.targets import find_target, target_names
from qcompile.errors import QCompileError
from qcompile.runtime import read_manifest

if TYPE_CHECKING:
    from qcompile.ir import Graph

log = logging.getLogger(__name__)
MOST_NAMED = 6
TUNINGS = Path("tunings.json")

InputShapes = Annotated[
    list[str] | None,
    Option(
        "--input-shape",
        metavar="3x320x320",
        help="One sample's shape, where an ONNX file leaves it open. Repeat it for each input.",
    ),
]
Outputs = Annotated[
    list[str] | None,
    Option("--output", metavar="TENSOR", help="An ONNX file's tensor to compute; may repeat."),
]


def build(
    source: Annotated[
        Path | None, Argument(metavar="[RUN|MODEL.onnx]", help="By default the latest run.")
    ] = None,
    target: Annotated[str, Option(help=f"host, {', '.join(target_names())}.")] = "host",
    os: Annotated[
        str | None, Option(help="linux, windows, macos or android; by default linux.")
    ] = None,
    optimize: Annotated[
        str | None, Option(help="speed, or size, which microcontrollers default to.")
    ] = None,
    float_abi: Annotated[
        str | None, Option(help="A microcontroller's: hard, softfp, or soft for no FPU.")
    ] = None,
    passes: Passes = None,
    dump_ir: Annotated[
        Path | None, Option(metavar="DIR", help="Write the IR after each pass.")
    ] = None,
    check_passes: Annotated[
        bool, Option("--check-passes", help="Stop at the first pass that changes the result.")
    ] = False,
    dump_kernels: Annotated[
        Path | None, Option(metavar="DIR", help="Write each kernel's TIR, schedule and assembly.")
    ] = None,
    schedule: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="Schedules every convolution's loops.")
    ] = None,
    name: Annotated[
        str, Option(help="Of the C function, static library and CMake package.")
    ] = "model",
    static: Annotated[bool, Option("--static", help="Make `run` need no library.")] = False,
    tune: Annotated[
        float | None,
        Option(metavar="SECONDS", min=0, help="Search for faster kernels and schedules."),
    ] = None,
    tunings: Annotated[
        Path | None,
        Option(metavar="FILE", help=f"Tunings to use; --tune adds to it, by default {TUNINGS}."),
    ] = None,
    mean: Mean = None,
    std: Std = None,
    classes: Classes = None,
    input_shapes: InputShapes = None,
    outputs: Outputs = None,
    out: Annotated[
        Path | None, Option(metavar="BUILD", help="By default build/RUN-TARGET.")
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Compile a run or an ONNX file into a folder that a device can run."""
    from qcompile.api import building, tuning
    from qcompile.api.runs import Run
    from qcompile.codegen.schedules.tunings import Tunings
    from qcompile.common import specs

    source, cpu = source or Run.latest().folder, find_target(target, os, optimize, float_abi)
    graph, names = _read_graph(source, input_shapes, outputs), read_classes(classes)
    extra = [specs.create("pass", spec, {}) for spec in passes or []]
    scheduler = specs.resolve("schedule", schedule, {})[0] if schedule else None
    if tune is not None:
        tunings = tunings or TUNINGS
        known = Tunings.load(tunings) if tunings.exists() else Tunings()
        tuning.tune(graph, cpu, tune, known, extra).save(tunings)
    stem = source.stem if source.is_file() else source.resolve().name
    folder = building.build(
        graph,
        cpu,
        out or Path("build") / "-".join(filter(None, [stem, target, os])),
        extra,
        mean=mean,
        std=std,
        classes=names,
        dump_ir=dump_ir,
        check_passes=check_passes,
        name=name,
        static=static,
        tunings=tunings,
        schedule=scheduler,
        dump_kernels=dump_kernels,
    )
    _report_kernels(read_manifest(folder))
    print(folder)


def export(
    run: Annotated[Path, Argument(metavar="RUN")],
    out: Annotated[Path, Option(metavar="FILE")],
    format: Annotated[str, Option(help="onnx, or qonnx for evenly spaced levels.")] = "onnx",
    input_shapes: InputShapes = None,
    outputs: Outputs = None,
    plugins: Plugins = None,
) -> None:
    """Write a run's frozen model for other tools."""
    from qcompile.api import exchange

    print(exchange.export(_read_graph(run, input_shapes, outputs), out, format))


def _read_graph(source: Path, input_shapes: list[str] | None, outputs: list[str] | None) -> "Graph":
    from qcompile.api.runs import Run

    if is_build(source):
        raise QCompileError(f"{source} is already a build; give the run that it came from")
    if not source.is_file():
        _refuse_onnx_options(source, input_shapes, outputs)
        return Run(source).graph()
    from qcompile.api.exchange import import_onnx

    return import_onnx(source, input_shapes, outputs)


def _refuse_onnx_options(source: Path, *options: list[str] | None) -> None:
    if source.is_dir() and any(options):
        raise QCompileError(f"--input-shape and --output are for an ONNX file, not for {source}")


def _report_kernels(manifest: dict[str, Any]) -> None:
    layers = manifest["layers"]
    counts = ", ".join(f"{n} {kind}" for kind, n in Counter(x["kernel"] for x in layers).items())
    log.info("layers: %s; weights: %s bytes", counts or "none", f"{manifest['weight_bytes']:,}")
    slower: dict[tuple[str, str], list[str]] = {}
    for layer in (layer for layer in layers if "reason" in layer):
        slower.setdefault((layer["kernel"], layer["reason"]), []).append(layer["name"])
    for (kernel, reason), names in slower.items():
        more = f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
        log.info("  %s%s: %s, since %s", ", ".join(names[:MOST_NAMED]), more, kernel, reason)
    for reason, count in Counter(x["reason"] for x in manifest["steps"] if "reason" in x).items():
        log.info("  %d other steps: %s", count, reason)
    if manifest["os"] == "bare-metal":
        log.info("flash: {flash_bytes:,} bytes; RAM: {ram_bytes:,}".format_map(manifest))
    if emulated := manifest["software_floats"]:
        log.info("with no FPU, these compute floats in software: %s", ", ".join(emulated))


def inspect(
    folder: RunOrBuild,
    as_json: AsJson = False,
    input_shapes: InputShapes = None,
    outputs: Outputs = None,
    plugins: Plugins = None,
) -> None:
    """Show each layer's widths and cost and, in a build, its kernel."""
    from qcompile.ir import summarize

    if is_build(folder):
        _refuse_onnx_options(folder, input_shapes, outputs)
        manifest = read_manifest(folder)
        keys = ("target", "weight_bytes", "arena_bytes", "flash_bytes", "ram_bytes", "layers")
        summary = {key: manifest[key] for key in keys if key in manifest}
    else:
        summary = summarize(_read_graph(folder, input_shapes, outputs))
    if as_json:
        print(json.dumps(summary))
        return
    columns = {
        "name": "layer",
        "weight_bits": ">weight bits",
        "activation_bits": ">input bits",
        "macs": ">MACs",
        "weight_bytes": ">bytes",
        **({"kernel": "kernel", "reason": "why not popcount"} if is_build(folder) else {}),
    }
    rows = ([layer.get(key, "") for key in columns] for layer in summary["layers"])
    print_table(list(columns.values()), rows)
    sizes = {"weights": "weight_bytes", "library": "flash_bytes", "memory to run": "ram_bytes"}
    for label, key in sizes.items():
        if key in summary:
            print(f"{label}: {summary[key]:,} bytes")
