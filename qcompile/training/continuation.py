"""What a recipe takes from the run that it starts from, so that training continues from there."""

import shlex
from collections.abc import Container
from pathlib import Path
from typing import Any

from qcompile.api.runs import Run
from qcompile.common import specs
from qcompile.common.upgrades import with_version_1_options
from qcompile.errors import QCompileError
from qcompile.methods import METHODS
from qcompile.models import MODELS
from qcompile.training.recipe import Recipe

FINE_TUNING_RATE = 1e-4


def continued(recipe: Recipe) -> Recipe:
    """With the model and the quantizing methods of its `init` run, unless it names its own.

    A run may come from anywhere, so code that it names is only run if the user names it too.
    """
    run = Run(Path(recipe.init or "").expanduser())
    if not recipe.init or not run.exists():
        return recipe
    earlier, given = recipe_of(run), recipe.model_fields_set
    inherited: dict[str, Any] = {"model": earlier.model}
    if "model" not in given:
        _check_built_in(run, "--model", earlier.model, MODELS)
    if "method" not in given and earlier.method != ["float"]:
        inherited |= {"method": _quantizing_methods(run, earlier), "skip": earlier.skip}
    if "quantize" in run.record() and "optimizer" not in given:
        inherited["lr"] = FINE_TUNING_RATE
    update = {key: value for key, value in inherited.items() if key not in given}
    if "method" in given and with_version_1_options(recipe.method) == earlier.method:
        update["method"] = earlier.method  # its weights need the scales that it had
    return recipe.model_copy(update=update)


def _quantizing_methods(run: Run, recipe: Recipe) -> list[str]:
    """Without those that only help training, such as one that needs a teacher."""
    kept, bases = [], []
    for spec in recipe.method:
        _check_built_in(run, "--method", spec, METHODS)
        method = specs.create("method", spec, METHODS)
        kept += [spec] if method.sites() or method.globs() else []
        bases += [method.default_base] if method.default_base else []
    return kept or bases[:1] or ["float"]


def _check_built_in(run: Run, option: str, spec: str, built_in: Container[str]) -> None:
    if spec.strip().partition(":")[0] not in built_in:
        raise QCompileError(
            f"{run.folder} was made with code that is not built in; if you trust it, "
            f"add {option} {shlex.quote(spec)}"
        )


def recipe_of(run: Run) -> Recipe:
    """The recipe that makes the network whose weights the run holds."""
    record = run.record()
    if "quantize" not in record:
        return Recipe.of(record["recipe"])
    if "model" not in record["recipe"]:
        raise QCompileError(
            f"{run.folder} was not made from a float PyTorch model, so it cannot be trained; "
            f"to use its widths alone, give --method lsq:plan={run.folder}"
        )
    return Recipe.of(record["recipe"], {"method": f"lsq:plan={run.folder.resolve()}"})
