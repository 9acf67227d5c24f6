"""The `build` and `inspect` commands."""

import json
import logging
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qcompile.cli.common import AsJson, RunOrBuild, is_build, print_table
from qcompile.errors import QCompileError
from qcompile.runtime import read_manifest

log = logging.getLogger(__name__)
MOST_NAMED = 6


def build(
    source: Annotated[
        Path | None, Argument(metavar="[RUN]", help="By default the latest run.")
    ] = None,
    target: Annotated[
        str, Option(help="host, x86, x86-avx512, x86-sse4, arm, arm-dotprod or armv7.")
    ] = "host",
    passes: Annotated[
        list[str] | None, Option("--pass", metavar="SPEC", help="file.py:Name; repeatable.")
    ] = None,
    dump_ir: Annotated[
        Path | None, Option(metavar="DIR", help="Write the IR after each pass.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="BUILD", help="By default build/RUN-TARGET.")
    ] = None,
) -> None:
    """Compile a run into a folder that a device can run."""
    from qcompile import compiler, specs
    from qcompile.runs import Run

    run = Run(source) if source else Run.latest()
    if is_build(run.folder):
        raise QCompileError(f"{run.folder} is already a build; give the run that it came from")
    graph = run.graph()
    extra = [specs.create("pass", spec, {}) for spec in passes or []]
    folder = out or Path("build") / f"{run.folder.resolve().name}-{target}"
    compiler.build(graph, target, folder, extra, dump_ir)
    _report_kernels(read_manifest(folder))
    print(folder)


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


def inspect(folder: RunOrBuild, as_json: AsJson = False) -> None:
    """Show each layer's widths and cost and, in a build, its kernel."""
    from qcompile.ir import summarize
    from qcompile.runs import Run

    if is_build(folder):
        manifest = read_manifest(folder)
        summary = {
            key: manifest[key] for key in ("target", "weight_bytes", "arena_bytes", "layers")
        }
    else:
        summary = summarize(Run(folder).graph())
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
    print(f"weights: {summary['weight_bytes']:,} bytes")
