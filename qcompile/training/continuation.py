"""What a recipe takes from the run that it starts from, so that training continues from there."""

from pathlib import Path
from typing import Any

from qcompile.api.runs import Run
from qcompile.common.upgrades import with_version_1_scales
from qcompile.errors import QCompileError
from qcompile.training.recipe import Recipe

FINE_TUNING_RATE = 1e-4


def continued(recipe: Recipe) -> Recipe:
    """With the model and the quantizing methods of its `init` run, unless it names its own."""
    run = Run(Path(recipe.init or "").expanduser())
    if not recipe.init or not run.exists():
        return recipe
    earlier, given = recipe_of(run), recipe.model_fields_set
    inherited: dict[str, Any] = {"model": earlier.model}
    if "method" not in given and earlier.method != ["float"]:
        inherited |= {"method": earlier.method, "skip": earlier.skip, "passes": earlier.passes}
    if "quantize" in run.record() and "optimizer" not in given:
        inherited["lr"] = FINE_TUNING_RATE
    update = {key: value for key, value in inherited.items() if key not in given}
    if with_version_1_scales(recipe.method) == earlier.method:  # its weights need those scales
        update["method"] = earlier.method
    return recipe.model_copy(update=update)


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
