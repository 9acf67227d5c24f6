"""Makes the network that a recipe describes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.api.preparation import prepare
from qcompile.api.runs import Run
from qcompile.common import specs
from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import Network
from qcompile.models import MODELS
from qcompile.passes import Pass
from qcompile.training.continuation import recipe_of
from qcompile.training.initial import Initial, read_initial
from qcompile.training.matching import fit_classes, fit_stem
from qcompile.training.recipe import Recipe


def make_network(
    recipe: Recipe, shape: tuple[int, ...], classes: Sequence[str], initial: Initial | None = None
) -> Network:
    model = make_model(recipe, shape, len(classes))
    if initial is None:
        return _prepare(model, recipe, shape)
    tensors = fit_stem(adapted_weights(model, initial), model.state_dict(), shape[0])
    tensors = fit_classes(tensors, model.state_dict(), initial.classes, classes)
    initial = replace(initial, tensors=tensors)
    # Weights load before `prepare`, since quantizers start from them; quantizers' state after.
    loaded = initial.load_into(model)
    net = _prepare(model, recipe, shape)
    rest = {key: tensor for key, tensor in tensors.items() if key not in loaded}
    rest = fit_classes(rest, net.state_dict(), initial.classes, classes)
    loaded |= replace(initial, tensors=rest).load_into(net)
    initial.report(model, loaded)
    return net


def make_model(recipe: Recipe, shape: tuple[int, ...], classes: int | None) -> nn.Module:
    counts = {"classes": classes, "num_classes": classes} if classes else {}
    model = specs.create("model", recipe.model, MODELS, shape=shape, **counts)
    if not isinstance(model, nn.Module):
        raise QCompileError(f"model {recipe.model} gave {type(model).__name__}, not an nn.Module")
    return model


def adapted_weights(model: nn.Module, initial: Initial) -> dict[str, Tensor]:
    """A model with an `adapt_weights` method may rename the tensors, or reshape itself to them."""
    adapt = getattr(model, "adapt_weights", None)
    return adapt(initial.tensors) if adapt else initial.tensors


def _prepare(model: nn.Module, recipe: Recipe, shape: tuple[int, ...]) -> Network:
    passes = recipe_passes(recipe, "training")
    return prepare(model, torch.randn(2, *shape), recipe.method, recipe.skip, passes)


def recipe_passes(recipe: Recipe, stage: str) -> list[Any]:
    """The recipe's passes of one stage.

    Lowering passes are applied as soon as the network is frozen, so that building a run never
    executes code that its recipe names.
    """
    passes = [specs.create("pass", spec, {}) for spec in recipe.passes]
    for spec, step in zip(recipe.passes, passes, strict=True):
        if not isinstance(step, Pass):
            raise QCompileError(f"{spec} is not a pass")
        if step.stage == "lowering" and (step.before or step.after):
            raise QCompileError(f"to place {step.name} among the lowering passes, give it to build")
    return [step for step in passes if step.stage == stage]


def load_network(folder: str) -> Network:
    """A finished run's network, in eval mode."""
    initial = read_initial(folder)
    record = Run(Path(folder)).record()
    recipe, shape = recipe_of(Run(Path(folder))), tuple(record["shape"])
    with torch.random.fork_rng(devices=[]):
        model = make_model(recipe, shape, len(record["classes"]))
        adapted_weights(model, initial)  # it may have taken its shape from its own starting weights
        net = _prepare(model, recipe, shape)
    initial.load_into(net)
    return net.eval()
