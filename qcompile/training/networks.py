"""Makes the network that a recipe describes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qcompile.api.preparation import prepare
from qcompile.api.runs import Run
from qcompile.common import specs
from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import Network
from qcompile.models import MODELS
from qcompile.passes import Pass
from qcompile.training.initial import Initial, read_initial
from qcompile.training.recipe import Recipe


def make_network(
    recipe: Recipe, shape: tuple[int, ...], classes: int, initial: Initial | None = None
) -> Network:
    model = specs.create(
        "model", recipe.model, MODELS, shape=shape, classes=classes, num_classes=classes
    )
    if not isinstance(model, nn.Module):
        raise QCompileError(f"model {recipe.model} gave {type(model).__name__}, not an nn.Module")
    if initial and callable(adapt := getattr(model, "adapt_weights", None)):
        initial = replace(initial, tensors=adapt(initial.tensors))
    # Weights load before `prepare`, since quantizers start from them; quantizers' state after.
    loaded = initial.load_into(model) if initial else set()
    passes = recipe_passes(recipe, "training")
    net = prepare(model, torch.randn(2, *shape), recipe.method, recipe.skip, passes)
    if initial:
        own_state = {k: v for k, v in initial.tensors.items() if k not in loaded}
        loaded |= Initial(initial.source, own_state).load_into(net)
        initial.report(model, loaded)
    return net


def recipe_passes(recipe: Recipe, stage: str) -> list[Any]:
    """Its lowering passes run on the frozen graph, so that a run never has `build` run code."""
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
    with torch.random.fork_rng(devices=[]):
        net = make_network(
            Recipe.of(record["recipe"]), tuple(record["shape"]), len(record["classes"])
        )
    initial.load_into(net)
    return net.eval()
