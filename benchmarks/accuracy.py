"""Trains the rows of a study in studies.toml, and records what their builds score.

Run it from the repository's root. Seeds that are on record are passed over, an interrupted run is
continued, and a run that another starts from is trained first.
"""

import argparse
import io
import json
import re
import shlex
import tomllib
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from records import cpu_name, read_record, update_record

from qcompile import cli
from qcompile.api.runs import Run

STUDIES = tomllib.loads((Path(__file__).parent / "studies.toml").read_text())
# Half the time on a CPU that has it, and many times more on any other.
PRECISION = "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"


def qcompile(*arguments: object) -> str:
    """What the command prints."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit as ended:
            if ended.code:
                raise
    return printed.getvalue()


def train_flags(study: dict[str, Any], row: str, seed: int, data: str) -> list[str]:
    flags = shlex.split(f"{study.get('train', '')} {study['rows'][row]}".format(seed=seed))
    return [*flags, "--set", f"precision={PRECISION}", "--set", "test=false", "--data", data]


def trained(name: str, row: str, seed: int, data: str) -> Path:
    """The row's finished run."""
    run, flags = Path("runs", name, f"{row}-{seed}"), train_flags(STUDIES[name], row, seed, data)
    train_parents(flags, data)
    qcompile("train", *flags, "--seed", seed, "--resume", "--out", run)
    return run


def train_parents(flags: list[str], data: str) -> None:
    """A parent that is trained again is recorded again, so that comparisons with it stay fair."""
    for name, row, seed in re.findall(r"runs/([\w-]+)/([\w-]+)-(\d+)", " ".join(flags)):
        parent = Run(Path("runs", name, f"{row}-{seed}"))
        if not (parent.exists() and "results" in parent.record()):
            record_accuracy(name, row, int(seed), data)


def record_latency(name: str, row: str, data: str) -> None:
    """Of the first seed's run or, without it, of a few steps, which give the same kernels."""
    with TemporaryDirectory() as scratch:
        run, build = Path("runs", name, f"{row}-0"), Path(scratch, "build")
        if not run.exists():
            run, flags = Path(scratch, "run"), train_flags(STUDIES[name], row, 0, data)
            train_parents(flags, data)
            qcompile("train", *flags, "--set", "steps=3", "--out", run)
        qcompile("build", run, "--out", build)
        size = json.loads(qcompile("inspect", build, "--json"))["weight_bytes"]
        timed = json.loads(qcompile("bench", build, "--json"))
    record(name, row, 0, {**timed, "weight_bytes": size, "cpu": cpu_name()})


def record(name: str, row: str, seed: int, figures: dict[str, Any]) -> None:
    update_record(name, f"{row}/{seed}", figures)
    print(name, row, seed, json.dumps(figures), flush=True)


def record_accuracy(name: str, row: str, seed: int, data: str) -> None:
    run = trained(name, row, seed, data)
    build = run / "host"
    qcompile("build", run, "--out", build)
    qcompile("verify", build)
    if STUDIES[name].get("arm"):
        qcompile("build", run, "--target", "arm", "--out", run / "arm")
        qcompile("verify", run / "arm")
    summary = json.loads(qcompile("inspect", build, "--json"))
    layers, metrics = summary["layers"], run / "metrics.jsonl"
    epochs = metrics.read_text().splitlines() if metrics.exists() else []
    last_epoch = json.loads(epochs[-1]) if epochs else {}
    figures = {
        **json.loads(qcompile("eval", build, "--data", data, "--json")),
        "weight_bytes": summary["weight_bytes"],
        "weight_bits": max(layer["weight_bits"] for layer in layers),
        "weights_left": round(
            sum(x["nonzero_weights"] for x in layers) / sum(x["weights"] for x in layers), 5
        ),
        **{key: round(value, 5) for key, value in last_epoch.items() if "/" in key},
        "precision": PRECISION,
    }
    record(name, row, seed, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("rows", nargs="*", help="by default all")
    parser.add_argument("--data", help="the folder of the study's data set")
    parser.add_argument("--seed", type=int, help="by default all that the study asks for")
    parser.add_argument(
        "--time", action="store_true", help="record latency and size instead of accuracy"
    )
    parser.add_argument("--again", action="store_true", help="score recorded seeds too")
    options = parser.parse_args()
    study = STUDIES[options.study]
    if not (data := options.data or study.get("data")):
        parser.error("this study's data set has no name; give its folder with --data")
    name, rows = options.study, options.rows or list(study["rows"])
    if options.time:
        for row in rows:
            record_latency(name, row, data)
        return
    seeds = range(study.get("seeds", 1)) if options.seed is None else [options.seed]
    for seed, row in product(seeds, rows):  # a seed's rows together, since they are compared
        if options.again or "precision" not in read_record(name).get(f"{row}/{seed}", {}):
            record_accuracy(name, row, seed, data)


if __name__ == "__main__":
    main()
