"""The `train` and `report` commands."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcompile.cli.common import Passes


def train(
    recipe: Annotated[Path | None, Argument(metavar="[RECIPE.toml]")] = None,
    model: Annotated[
        str | None, Option(help="A built-in name, package.module:factory or file.py:factory.")
    ] = None,
    data: Annotated[str | None, Option(help="A built-in name, a path or a factory.")] = None,
    method: Annotated[
        list[str] | None, Option(metavar="SPEC", help="name or name:key=value,...; repeatable.")
    ] = None,
    epochs: int | None = None,
    seed: int | None = None,
    init: Annotated[
        str | None, Option(help="A run, a state-dict file or a Hugging Face name to start from.")
    ] = None,
    passes: Passes = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any recipe key; repeatable.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run at --out, or the latest.")
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="By default a new folder in runs/.")
    ] = None,
) -> None:
    """Train a model and freeze it. By default: a small binary CNN on the UCI digits."""
    from qcompile import training
    from qcompile.api.runs import Run
    from qcompile.training.recipe import parse_setting, read_settings

    if resume and out is None:
        out = Run.latest().folder
    flags = {
        "model": model,
        "data": data,
        "method": method,
        "epochs": epochs,
        "seed": seed,
        "init": init,
        "passes": passes,
    }
    resolved = training.Recipe.of(
        Run(out).record()["recipe"] if resume and out and Run(out).exists() else {},
        read_settings(recipe) if recipe else {},
        *map(parse_setting, settings or []),
        {key: value for key, value in flags.items() if value is not None},
    )
    run = training.train(resolved, out, resume)
    if os.environ.get("RANK", "0") != "0":
        return
    results = run.record()["results"]
    figures = [
        f"{split} {k} {v:.4f}" for split, metrics in results.items() for k, v in metrics.items()
    ]
    print(run.folder, *figures, sep="  ")


def report(
    run: Annotated[Path, Argument(metavar="RUN")],
    build: Annotated[
        Path | None, Argument(metavar="[BUILD]", help="Adds kernels and times.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="By default in the run.")] = None,
) -> None:
    """Write one HTML page of a run's curves, weights and layers."""
    from qcompile.api.runs import Run
    from qcompile.report import write_report

    print(write_report(Run(run), build, out or run / "report.html"))
