"""Trains the rows of a study in studies.toml, and records what their builds score.

Run it from the repository's root. A run that was interrupted is continued.
"""

import argparse
import io
import json
import shlex
import tomllib
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from records import cpu_name, update_record

from qcompile import cli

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


def train_flags(study: dict[str, Any], row: str, data: str) -> list[str]:
    flags = shlex.split(f"{study.get('train', '')} {study['rows'][row]}")
    return [*flags, "--set", f"precision={PRECISION}", "--data", data]


def latency(study: dict[str, Any], row: str, data: str) -> dict[str, Any]:
    """Of a build after a few steps, which has the kernels of the finished one."""
    with TemporaryDirectory() as scratch:
        run, build = Path(scratch, "run"), Path(scratch, "build")
        brief = ["--set", "steps=3", "--set", "test=false"]
        qcompile("train", *train_flags(study, row, data), *brief, "--out", run)
        qcompile("build", run, "--out", build)
        size = json.loads(qcompile("inspect", build, "--json"))["weight_bytes"]
        timed = json.loads(qcompile("bench", build, "--json"))
        return {**timed, "weight_bytes": size, "cpu": cpu_name()}


def measure(study: dict[str, Any], row: str, seed: int, run: Path, data: str) -> dict[str, Any]:
    qcompile("train", *train_flags(study, row, data), "--seed", seed, "--resume", "--out", run)
    build = run / "host"
    qcompile("build", run, "--out", build)
    qcompile("verify", build)
    if study.get("arm"):
        qcompile("build", run, "--target", "arm", "--out", run / "arm")
        qcompile("verify", run / "arm")
    summary = json.loads(qcompile("inspect", build, "--json"))
    layers, metrics = summary["layers"], run / "metrics.jsonl"
    epochs = metrics.read_text().splitlines() if metrics.exists() else []
    last_epoch = json.loads(epochs[-1]) if epochs else {}
    return {
        **json.loads(qcompile("eval", build, "--data", data, "--json")),
        "weight_bytes": summary["weight_bytes"],
        "weight_bits": max(layer["weight_bits"] for layer in layers),
        "weights_left": round(
            sum(x["nonzero_weights"] for x in layers) / sum(x["weights"] for x in layers), 5
        ),
        **{key: round(value, 5) for key, value in last_epoch.items() if "/" in key},
        "precision": PRECISION,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("rows", nargs="*", help="by default all")
    parser.add_argument("--data", help="the folder of the study's data set")
    parser.add_argument("--seed", type=int, help="by default all that the study asks for")
    parser.add_argument(
        "--time", action="store_true", help="record latency and size instead of accuracy"
    )
    options = parser.parse_args()
    study = STUDIES[options.study]
    if not (data := options.data or study.get("data")):
        parser.error("this study's data set has no name; give its folder with --data")
    for row in options.rows or study["rows"]:
        seeds = range(study.get("seeds", {}).get(row, 1))
        for seed in seeds if options.seed is None else [options.seed]:
            run = Path("runs") / options.study / f"{row}-{seed}"
            if options.time:
                figures = latency(study, row, data)
            else:
                figures = measure(study, row, seed, run, data)
            update_record(options.study, f"{row}/{seed}", figures)
            print(run, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
