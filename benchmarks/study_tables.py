"""The docs' tables of what accuracy.py has recorded."""

from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

from records import MISSING, markdown, read_record
from scipy.stats import sem, t

Columns = dict[str, tuple[str, str]]
"""For each heading, a recorded figure's key and its format."""

TOP1, BYTES = {"test accuracy, %": ("top1", ".2%")}, {"weights, bytes": ("weight_bytes", ",.0f")}
MS = {"ms": ("min_ms", ".3f")}
CIFAR_PARENT = "cifar10-float", "converged"
QUANTIZERS = "float int8 bwn twn ttq dorefa lqnet qil hwgq bnn xnor bireal reactnet groupnet ebc"
GOALS = {
    "float": "The reference",
    "int8": "No loss, and the least effort",
    "dorefa": "Little loss at 2 bits",
    "hwgq": "Less time for a small loss",
    "bireal": "The least time",
    "groupnet": "Binary kernels at full accuracy",
    "ebc": "The smallest file",
}
PAPER_PMF = {
    "LeNet-300": ("98.55", "98.05", "98.13", "98.18", "98.21", "98.24"),
    "LeNet-5": ("99.39", "99.30", "99.27", "99.31", "99.28", "99.44"),
}


def seeds(study: str, row: str, key: str) -> dict[str, Any]:
    entries = ((*name.rsplit("/", 1), figures) for name, figures in read_record(study).items())
    return {seed: figures[key] for name, seed, figures in entries if name == row and key in figures}


def margin(values: list[float]) -> float:
    """Half of Student's 95% interval for the mean."""
    return float(t.ppf(0.975, len(values) - 1) * sem(values))


def cell(study: str, row: str, key: str = "top1", form: str = ".2%") -> str:
    """The mean over seeds; for a score, with its 95% interval and their number."""
    recorded = seeds(study, row, key)
    if key == "weight_bytes":  # a size depends on the CPU, so prefer the build that was timed
        recorded = {seed: recorded[seed] for seed in seeds(study, row, "cpu")} or recorded
    if not (values := list(recorded.values())):
        return MISSING
    text = format(mean(values), form)
    if len(values) > 1 and key in ("top1", "ap", "ap50"):
        text += f" ± {margin(values):{form}} ({len(values)})"
    return text.replace("%", "")


def gain(study: str, row: str, baseline: str, key: str = "top1") -> str:
    """In points over the baseline's runs of the same seeds, with Student's 95% interval."""
    ours, theirs = (seeds(study, name, key) for name in (row, baseline))
    gains = [100 * (ours[seed] - theirs[seed]) for seed in ours.keys() & theirs.keys()]
    return "" if row == baseline else with_interval(gains)


def gain_over_parent(study: str, row: str, parent: tuple[str, str]) -> str:
    """The same over the one run that every seed starts from."""
    (start,) = seeds(*parent, "top1").values()
    return with_interval([100 * (ours - start) for ours in seeds(study, row, "top1").values()])


def with_interval(gains: list[float]) -> str:
    if len(gains) < 2:
        return ""
    middle, half = mean(gains), margin(gains)
    return f"{middle:+.2f} ({middle - half:+.2f} to {middle + half:+.2f})"


def studies_table(columns: Columns, *rows: tuple[str, str, str], baseline: str = "") -> str:
    """Each row is a label, a study and one of that study's rows.

    With a `baseline` row, a last column has each row's gain over it in the first figure.
    """
    key = next(iter(columns.values()))[0]
    cells = (
        [label, *(cell(*row, *c) for c in columns.values())]
        + [gain(*row, baseline, key)] * bool(baseline)
        for label, *row in rows
    )
    return markdown(["", *columns] + ["gain, points (95% interval)"] * bool(baseline), cells)


def study_table(study: str, rows: dict[str, str], columns: Columns, baseline: str = "") -> str:
    labelled = ((label, study, row) for row, label in rows.items())
    return studies_table(columns, *labelled, baseline=baseline)


def side_by_side(studies: dict[str, str], rows: dict[str, tuple[str, str]]) -> list[list[str]]:
    """For each row, given with its label and its baseline, its score and gain in each study."""
    return [
        [label, *(x for study in studies for x in (cell(study, row), gain(study, row, baseline)))]
        for row, (label, baseline) in rows.items()
    ]


def quoted(*names: str) -> dict[str, str]:
    return {name: f"`{name}`" for name in names}


def mean_field() -> str:
    studies = {model: "pmf-" + model.lower().replace("-", "") for model in PAPER_PMF}
    rows = (
        [
            f"`{method}`",
            *(x for m, study in studies.items() for x in (cell(study, method), PAPER_PMF[m][n])),
            format(max(seeds("pmf-lenet300", method, "weight_bytes").values()), ","),
        ]
        for n, method in enumerate(("float", "bc", "proxquant", "picm", "pgd", "pmf"))
    )
    headings = (heading for model in studies for heading in (model, "the paper's"))
    return markdown(["Test accuracy, %", *headings, "LeNet-300, most bytes"], rows)


def admm() -> str:
    """Each width of ADMM is compared with the straight-through method of that width."""
    rows = {
        "float": ("float, trained further", "float"),
        "twn": ("`twn`", "twn"),
        "ternary": ("`admm:levels=ternary`", "twn"),
        "bwn": ("`bwn`", "bwn"),
        "binary": ("`admm:levels=binary`", "bwn"),
    }
    studies = {"admm-mnist": "MNIST", "admm-cifar10": "CIFAR-10, JPEG copy"}
    headings = (x for name in studies.values() for x in (name, "gain over the row above"))
    return markdown(["Test accuracy, %", *headings], side_by_side(studies, rows))


def auxiliary() -> str:
    """Each depth has its own float run, and its gains are over two bits alone."""
    rows = {"alone": ("2-bit, alone", "alone")}
    rows |= {row: (f"with `{row}`", "alone") for row in ("deep-supervision", "distill", "aux")}
    studies = {"aux": "18 layers", "aux-deep": "34 layers"}
    floats = ["float", cell("aux-float", "float"), "", cell("aux-float", "deep"), ""]
    headings = (x for name in studies.values() for x in (name, "gain, points"))
    return markdown(["Test accuracy, %", *headings], [floats, *side_by_side(studies, rows)])


def claims() -> str:
    def measured(*comparison: str) -> str:
        return gain(*comparison) or MISSING

    rows = [
        ("`pmf`, LeNet-300, %", "98.24", cell("pmf-lenet300", "pmf")),
        ("`pmf`, LeNet-5, %", "99.44", cell("pmf-lenet5", "pmf")),
        ("`pmf` against `bc`, LeNet-300, points", "+0.19", measured("pmf-lenet300", "pmf", "bc")),
        ("`pmf` against `bc`, LeNet-5, points", "+0.14", measured("pmf-lenet5", "pmf", "bc")),
        ("`proxquant`, LeNet-300, %", "98.13", cell("pmf-lenet300", "proxquant")),
        (
            "Ternary `admm` against float, points",
            "about -2, on ImageNet",
            gain_over_parent("admm-cifar10", "ternary", CIFAR_PARENT),
        ),
        (
            "`aux` at 2 bits, 18 layers without shortcuts, points",
            "+3.3, on CIFAR-100",
            measured("aux", "aux", "alone"),
        ),
        ("The same with 34 layers", "", measured("aux-deep", "aux", "alone")),
        ("`ebc`, LeNet-300 with 1.6% of its weights, %", "98.2", cell("ebc", "zero-action")),
        ("`ebc`, LeNet-5 with 0.7%, %", "99.0", cell("ebc", "lenet5")),
        (
            "`ebc`'s agents against zero action, points",
            "not given",
            measured("ebc", "agents", "zero-action"),
        ),
        (
            "`cibcnn` against no graph, points",
            "+0.09, on MNIST",
            measured("cibcnn-fashion", "mined", "none"),
        ),
    ]
    return markdown(["", "the paper's", "ours"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "claims": claims,
    "choosing": partial(
        study_table,
        "quantizers",
        {name: f"{goal}: `{name}`" for name, goal in GOALS.items()},
        TOP1 | BYTES | MS,
    ),
    "quantizers": partial(
        study_table, "quantizers", quoted(*QUANTIZERS.split()), TOP1 | BYTES | MS
    ),
    "binary": partial(
        study_table,
        "binary",
        {
            "float": "float",
            "reactnet": "`reactnet`, two stages",
            "groupnet": "`groupnet`, two branches",
        },
        TOP1 | MS,
        "float",
    ),
    "mean-field": mean_field,
    "admm": admm,
    "cibcnn": partial(
        study_table,
        "cibcnn-fashion",
        {
            "none": "no graph",
            "random": "random graph",
            "mined": "mined graph",
            "wider": "no graph, width 20",
        },
        TOP1 | MS,
        "none",
    ),
    "ebc": partial(
        study_table,
        "ebc",
        {
            "zero-action": "LeNet-300, zero action",
            "random": "LeNet-300, random search",
            "agents": "LeNet-300, agents",
        },
        TOP1 | {"weights left, %": ("weights_left", ".2%"), "bits": ("weight_bits", "")} | BYTES,
        "zero-action",
    ),
    "aux": auxiliary,
    "detection": partial(
        studies_table,
        {"AP": ("ap", ".3f"), "AP50": ("ap50", ".3f")} | BYTES,
        ("float", "detection-float", "float"),
        ("4-bit", "detection", "plain"),
        ("with `aux`", "detection", "aux"),
        ("with unshared heads too", "detection", "unshared"),
        baseline="plain",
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
        ("float", *CIFAR_PARENT),
        ("`lsq:w=4,a=4`", "lsq-cifar10", "w4a4"),
        ("`lsq:w=2,a=2`", "lsq-cifar10", "w2a2"),
    ),
    "vit": partial(
        study_table,
        "vit",
        {"float": "float", "ternary": "ternary weights", "binary": "binary weights and inputs"},
        TOP1 | BYTES | MS,
    ),
}
