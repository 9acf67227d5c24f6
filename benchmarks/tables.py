"""Writes the recorded figures into the docs, between `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import coverage_tables
import platform_tables
import post_training_table
import speed_tables
from records import MISSING, markdown, read_record
from scipy.stats import ttest_rel

DOCS = Path(__file__).parents[1] / "docs"

PAPER_PMF = {
    "LeNet-300": ("98.55", "98.05", "98.13", "98.18", "98.21", "98.24"),
    "LeNet-5": ("99.39", "99.30", "99.27", "99.31", "99.28", "99.44"),
}


def seeds(study: str, row: str, key: str) -> list[Any]:
    entries = sorted(read_record(study).items())
    return [x[key] for name, x in entries if name.rpartition("/")[0] == row and key in x]


def cell(study: str, row: str, key: str = "top1", form: str = ".2%") -> str:
    """The mean over seeds, with each seed's figure if there are several."""
    if not (values := seeds(study, row, key)):
        return MISSING
    each = f" ({', '.join(format(x, form) for x in values)})" * (len(values) > 1)
    return (format(mean(values), form) + each).replace("%", "")


def studies_table(columns: dict[str, tuple[str, str]], *rows: tuple[str, str, str]) -> str:
    """Each row is a label, a study and one of that study's rows."""
    cells = ([label, *(cell(*row, *c) for c in columns.values())] for label, *row in rows)
    return markdown(["", *columns], cells)


def study_table(study: str, rows: dict[str, str], columns: dict[str, tuple[str, str]]) -> str:
    return studies_table(columns, *((label, study, row) for row, label in rows.items()))


def gain(study: str, row: str, baseline: str) -> str:
    """In points over the baseline's runs of the same seeds, with Student's 95% interval."""
    ours, theirs = (seeds(study, name, "top1") for name in (row, baseline))
    if row == baseline or len(ours) != len(theirs) or len(ours) < 2:
        return ""
    lo, hi = ttest_rel(ours, theirs).confidence_interval()
    return f"{100 * (mean(ours) - mean(theirs)):+.2f} ({100 * lo:+.2f} to {100 * hi:+.2f})"


def comparison(study: str, rows: dict[str, str], columns: dict[str, tuple[str, str]]) -> str:
    """A study's table, with each row's gain over the first."""
    baseline = next(iter(rows))
    cells = (
        [label, *(cell(study, row, *c) for c in columns.values()), gain(study, row, baseline)]
        for row, label in rows.items()
    )
    return markdown(["", *columns, "gain, points (95% interval)"], cells)


def quoted(*names: str) -> dict[str, str]:
    return {name: f"`{name}`" for name in names}


def mean_field() -> str:
    methods, rows = ("float", "bc", "proxquant", "picm", "pgd", "pmf"), []
    for model, paper in PAPER_PMF.items():
        study = "pmf-" + model.lower().replace("-", "")
        rows += [
            [model, *(cell(study, method) for method in methods)],
            [f"{model}, the paper's", *paper],
            [
                f"{model}, bytes",
                *(f"{max(seeds(study, m, 'weight_bytes') or [0]):,}" for m in methods),
            ],
        ]
    return markdown(["Test accuracy, %", *quoted(*methods).values()], rows)


def admm() -> str:
    starts = {"admm-mnist": "pmf-lenet5", "admm-cifar10": "cifar10-float"}
    rows = [["float", *(x for start in starts.values() for x in (cell(start, "float"), ""))]]
    for levels in ("binary", "ternary", "2", "4"):
        cells = (cell(study, row) for study in starts for row in (levels, f"{levels}-projected"))
        rows.append([f"`levels={levels}`", *cells])
    headings = ["MNIST", "projected only", "CIFAR-10, JPEG copy", "projected only"]
    return markdown(["Test accuracy, %", *headings], rows)


def agreement() -> str:
    keys = ("density", "firing", "plain_agreement", "agreement")
    rows = (
        [
            f"`{layer}`",
            *(cell("cibcnn-mnist", "cibcnn", f"cibcnn/{k}/{layer}", ".3f") for k in keys),
        ]
        for layer in ("features.0.conv", "features.1.conv")
    )
    headings = ["density", "share of edges firing", "agreement without edges", "with them"]
    accuracy = f"\nCompiled test accuracy: {cell('cibcnn-mnist', 'cibcnn')}%.\n"
    return markdown(["Layer", *headings], rows) + accuracy


def plain_table(benchmark: str, first: str, columns: dict[str, Callable[[Any], object]]) -> str:
    rows = read_record(benchmark).items()
    return markdown([first, *columns], ([k, *(f(x) for f in columns.values())] for k, x in rows))


def by_cpu(benchmark: str, first: str, show: Callable[[Any], str]) -> str:
    record = read_record(benchmark)
    rows, cpus = (dict.fromkeys(key.split("/")[side] for key in record) for side in (0, 1))
    cells = {key: show(figures) for key, figures in record.items()}
    return markdown(
        [first, *cpus],
        ([row, *(cells.get(f"{row}/{cpu}", MISSING) for cpu in cpus)] for row in rows),
    )


TOP1, BYTES = {"test accuracy, %": ("top1", ".2%")}, {"weights, bytes": ("weight_bytes", ",")}
QUANTIZERS = "float int8 bwn twn ttq dorefa lqnet qil hwgq bnn xnor bireal reactnet groupnet"
TABLES: dict[str, Callable[[], str]] = {
    "quantizers": partial(
        study_table,
        "quantizers",
        quoted(*QUANTIZERS.split()),
        TOP1 | BYTES | {"ms": ("min_ms", ".3f")},
    ),
    "mean-field": mean_field,
    "admm": admm,
    "agreement": agreement,
    "cibcnn": partial(
        comparison,
        "cibcnn-fashion",
        {"none": "no graph", "random": "random graph", "mined": "mined graph"},
        TOP1
        | {
            "density, first layer": ("cibcnn/density/features.0.conv", ".3f"),
            "second": ("cibcnn/density/features.1.conv", ".3f"),
        },
    ),
    "ebc": partial(
        study_table,
        "ebc",
        {
            "lenet300": "LeNet-300",
            "lenet300-zero-action": "LeNet-300, zero action",
            "lenet300-sparser": "LeNet-300, as sparse as the paper's",
            "lenet5": "LeNet-5",
            "lenet5-zero-action": "LeNet-5, zero action",
        },
        TOP1 | {"weights left, %": ("weights_left", ".2%"), "bits": ("weight_bits", "")} | BYTES,
    ),
    "aux": partial(
        comparison,
        "aux",
        {
            "alone": "alone",
            **quoted("deep-supervision", "distill", "aux"),
            "teacher": "the float teacher",
        },
        TOP1,
    ),
    "detection": partial(
        study_table,
        "detection",
        {
            "float": "float",
            "plain": "4-bit",
            "aux": "with `aux`",
            "unshared": "with unshared heads too",
        },
        {"AP": ("ap", ".3f"), "AP50": ("ap50", ".3f")} | BYTES,
    ),
    "camvid": partial(
        studies_table,
        {"mIoU, %": ("miou", ".1%"), "pixel accuracy, %": ("pixel_accuracy", ".1%")} | BYTES,
        ("float", "camvid-float", "float"),
        ("4-bit", "camvid", "w4a4"),
    ),
    "lsq": partial(
        studies_table,
        TOP1 | BYTES,
        ("float", "cifar10-float", "converged"),
        ("`lsq:w=4,a=4`", "lsq-cifar10", "w4a4"),
        ("`lsq:w=2,a=2`", "lsq-cifar10", "w2a2"),
    ),
    "vit": partial(
        study_table,
        "vit",
        {"float": "float", "ternary": "ternary weights", "binary": "binary weights and inputs"},
        TOP1 | BYTES | {"ms": ("min_ms", ".3f")},
    ),
    **speed_tables.TABLES,
    "sweep": coverage_tables.sweep,
    "onnx-models": coverage_tables.onnx_models,
    "microcontrollers": platform_tables.microcontrollers,
    "web": platform_tables.web,
    "post-training": post_training_table.table,
    "kernels": partial(
        by_cpu,
        "kernels",
        "Height x width x channels: GMAC/s (of peak)",
        lambda x: f"{x['gmacs']} ({x['gmacs'] / x['peak']:.0%})",
    ),
    "interactions": partial(
        by_cpu, "interactions", "Bi-Real-18, least ms on one thread", lambda x: f"{x['min_ms']:.2f}"
    ),
    "scaling": partial(plain_table, "scaling", "", {"measured": lambda x: x["value"]}),
}


def with_tables(text: str) -> str:
    pattern = r"(?s)(<!-- table: (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("**/*.md"):
        page.write_text(with_tables(page.read_text()))
    speed_tables.draw(DOCS / "images" / "speed.svg")
