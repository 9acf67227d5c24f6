"""How each supported PyTorch op is said in the IR. Importing a module registers its ops."""

from typing import Any

from torch import Tensor

from qcompile.frontend.torch.converters import (
    activations,
    arithmetic,
    layers,
    movement,
    norms,
    pooling,
    products,
    reductions,
    steps,
)
from qcompile.frontend.torch.converters.steps import CASTS, cast
from qcompile.frontend.torch.value import CONVERTERS

__all__ = ["CASTS", "GROUPS", "cast", "trailing_axes"]

GROUPS = (layers, products, norms, activations, arithmetic, steps, pooling, reductions, movement)
_ELEMENTWISE = {group.__name__ for group in (activations, arithmetic, steps)}


def trailing_axes(name: str, args: Any, kwargs: Any) -> int | None:
    """How many of the last axes the call works along, if it treats all before them alike."""
    if name in ("softmax", "log_softmax", "glu"):
        return 1 if kwargs.get("dim", args[-1]) == -1 else None
    if name in ("layer_norm", "rms_norm"):
        return len(kwargs.get("normalized_shape") or args[1])
    if CONVERTERS[name].__module__ == products.__name__:
        is_dense = name in ("matmul", "mm") and isinstance(args[-1], Tensor) and args[-1].dim() == 2
        return 1 if is_dense else 2
    if CONVERTERS[name].__module__ in _ELEMENTWISE and name != "prelu":
        return 0
    return {"linear": 1, "dropout": 0, "contiguous": 0, "clone": 0}.get(name)
