"""The recipe's optimizer and learning-rate schedule."""

import math
from typing import Any

from torch import optim

from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import Network
from qcompile.training.recipe import Recipe


def make_optimizer(net: Network, recipe: Recipe) -> optim.Optimizer:
    """Decay applies to weights alone, not to biases, BatchNorm or a quantizer's scalars."""
    special: list[dict[str, Any]] = [g for m in net.methods for g in m.parameter_groups()]  # type: ignore[operator]
    taken = {parameter for group in special for parameter in group["params"]}
    left_out = taken | net.idle_parameters()
    rest = [p for p in net.parameters() if p.requires_grad and p not in left_out]
    if not rest and not taken:
        raise QCompileError("the model has no parameters to train")
    groups: list[dict[str, Any]] = [
        {"params": [p for p in rest if p.dim() > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in rest if p.dim() <= 1]},
        *special,
    ]
    if recipe.optimizer == "sgd":
        return optim.SGD(groups, recipe.lr, recipe.momentum)
    adam = optim.AdamW if recipe.optimizer == "adamw" else optim.Adam
    return adam(groups, recipe.lr, (recipe.momentum, 0.999), weight_decay=0, fused=True)


def set_learning_rate(optimizer: optim.Optimizer, recipe: Recipe, step: int, stage: range) -> None:
    """The rate depends on the step alone, so a resumed run needs no scheduler state."""
    step, steps = step - stage.start, len(stage)
    factor = min(1.0, (step + 1) / (recipe.warmup_steps + 1))
    if recipe.schedule == "cosine":
        factor *= (1 + math.cos(math.pi * step / steps)) / 2
    elif recipe.schedule == "step":
        factor *= recipe.decay_factor ** (step // recipe.decay_every)
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
