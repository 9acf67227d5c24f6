"""Lays the report out. Everything that came from the user passes through `escape`."""

import base64
import io
import json
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from qcompile import ir
from qcompile.api.emulators import is_foreign
from qcompile.api.execution import Runner
from qcompile.api.runs import Run
from qcompile.common.files import staged
from qcompile.errors import QCompileError
from qcompile.report import figures
from qcompile.runtime import read_manifest

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="qcompile">
"""
_STYLE = """<meta name="viewport" content="width=device-width">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330 }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1 { overflow-wrap: anywhere } h2 { margin-top: 1.8em; font-size: 1.15em }
img { max-width: 100% } div { overflow-x: auto } table { border-collapse: collapse }
th, td { padding: .2em 1.2em .2em 0; text-align: left; border-bottom: 1px solid #e2e5ea }
.number { text-align: right; font-variant-numeric: tabular-nums }
</style>"""
_DRAWN = ("layers", "tried", "curve")
_LAYER_COLUMNS = {
    "name": "layer",
    "weight_bits": "weight bits",
    "activation_bits": "input bits",
    "error": "error",
    "macs": "MACs",
    "weight_bytes": "bytes",
    "kernel": "kernel",
    "ms": "ms",
    "reason": "why not popcount",
}


def write_report(run: Run, build: Path | None, out: Path) -> Path:
    """A run that is still training gets its curves and histograms so far."""
    if out.exists() and not out.read_bytes().startswith(_HEAD.encode()):
        raise QCompileError(f"{out} exists, and is not a report; choose another --out")
    title = escape(run.folder.resolve().name)
    sections = _sections(run, build).items()
    body = "".join(f"<h2>{heading}</h2>\n{html}\n" for heading, html in sections if html)
    with staged(out) as draft:
        page = f"{_HEAD}<title>{title}</title>\n{_STYLE}\n<h1>{title}</h1>\n{body}</html>\n"
        draft.write_text(page, "utf-8", "replace")
    return out


def _sections(run: Run, build: Path | None) -> dict[str, str]:
    """Each heading's HTML, which is empty where the run has nothing to show."""
    record = run.record()
    graph = run.graph() if "results" in record else None
    summary = _measured(build) if build else ir.summarize(graph) if graph else {}
    layers, costs = summary.pop("layers", []), record.get("quantization", {})
    errors = {layer["name"]: layer["error"] for layer in costs.get("layers", ())}
    layers = [x | {"error": errors[x["name"]]} if x["name"] in errors else x for x in layers]
    scores = {
        f"{split} {key}": score
        for split, metrics in record.get("results", {}).items()
        for key, score in metrics.items()
    }
    headline = {key.replace("_", " "): value for key, value in (scores | summary).items()}
    columns = [key for key in _LAYER_COLUMNS if any(key in layer for layer in layers)]
    return {
        "Results": _table(list(headline), [list(headline.values())] if headline else []),
        "Cost of quantizing": _pairs("figure", {k: v for k, v in costs.items() if k not in _DRAWN}),
        "Accuracy against time": _image(figures.trade_off(costs) if costs else None),
        "Each layer's error": _image(figures.layer_errors(costs["layers"]) if costs else None),
        "Training": _image(figures.curves(_rows(run.metrics_file))),
        "Layers": _table(
            [_LAYER_COLUMNS[key] for key in columns],
            [[layer.get(key, "") for key in columns] for layer in layers],
        ),
        "Weights before quantization": _image(figures.histograms(_rows(run.histograms_file))),
        "Codebooks": _image(figures.codebooks(graph) if graph else None),
        "Channel graphs": _image(figures.channel_graphs(graph) if graph else None),
        "Recipe": _pairs("setting", record.get("quantize", record["recipe"]) | record["versions"]),
    }


def _pairs(heading: str, values: dict[str, Any]) -> str:
    """A table with a row for each value that is set."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return ", ".join(map(str, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    rows = [[key, text(value)] for key, value in values.items() if value not in (None, [])]
    return _table([heading, "value"], rows)


def _measured(build: Path) -> dict[str, Any]:
    manifest = read_manifest(build)
    summary = {key: manifest[key] for key in ("target", "weight_bytes", "arena_bytes", "layers")}
    if is_foreign(manifest):
        return summary | {"ms": "not measured: this machine can only emulate the build"}
    timing = Runner(build).time(1, profile=True)
    for layer in summary["layers"]:
        layer["ms"] = timing["step_ms"][layer["step"]]
    return summary | {"ms": timing["min_ms"]}


def _rows(path: Path) -> list[Any]:
    try:
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
    except ValueError as error:
        raise QCompileError(f"cannot read {path}: {error}") from error


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    styles = [' class="number"' * isinstance(cell, int | float) for cell in rows[0]]

    def line(tag: str, cells: Iterable[object]) -> str:
        texts = (
            f"{x:,}" if isinstance(x, int) else f"{x:.4f}" if isinstance(x, float) else str(x)
            for x in cells
        )
        return (
            "<tr>"
            + "".join(
                f"<{tag}{style}>{escape(text)}</{tag}>"
                for style, text in zip(styles, texts, strict=True)
            )
            + "</tr>\n"
        )

    lines = [line("th", headings), *(line("td", row) for row in rows)]
    return f"<div><table>\n{''.join(lines)}</table></div>"


def _image(figure: Figure | None) -> str:
    if not figure:
        return ""
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    data = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="" src="data:image/svg+xml;base64,{data}">'
