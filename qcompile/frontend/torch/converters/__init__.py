"""How each supported PyTorch op is said in the IR. Importing a module registers its ops."""

from typing import Any

from qcompile.frontend.torch.converters import (
    activations,
    arithmetic,
    layers,
    movement,
    norms,
    pooling,
    reductions,
    steps,
)
from qcompile.frontend.torch.converters.steps import CASTS, cast
from qcompile.frontend.torch.value import CONVERTERS

__all__ = ["CASTS", "GROUPS", "cast", "counts_axes_from_the_end"]

GROUPS = (layers, norms, activations, arithmetic, steps, pooling, reductions, movement)
_ELEMENTWISE = {group.__name__ for group in (activations, arithmetic, steps)}


def counts_axes_from_the_end(name: str, args: Any, kwargs: Any) -> bool:
    """True if the call would do the same with more leading dimensions."""
    if name in ("softmax", "log_softmax", "glu"):
        return kwargs.get("dim", args[-1]) == -1
    is_elementwise = CONVERTERS[name].__module__ in _ELEMENTWISE and name != "prelu"
    return is_elementwise or name in ("linear", "layer_norm", "dropout", "contiguous", "clone")
