"""How each supported PyTorch op is said in the IR. Importing a module registers its ops."""

from typing import Any

from qcompile.frontend.torch.converters import arithmetic, layers, movement, pooling
from qcompile.frontend.torch.converters.movement import CASTS, cast
from qcompile.frontend.torch.value import CONVERTERS

__all__ = [
    "CASTS",
    "arithmetic",
    "cast",
    "counts_axes_from_the_end",
    "layers",
    "movement",
    "pooling",
]


def counts_axes_from_the_end(name: str, args: Any, kwargs: Any) -> bool:
    """True if the call would do the same with more leading dimensions."""
    if name in ("softmax", "log_softmax"):
        return kwargs.get("dim", args[-1]) == -1
    is_elementwise = CONVERTERS[name].__module__ == arithmetic.__name__ and name != "prelu"
    return is_elementwise or name in ("linear", "layer_norm", "dropout", "contiguous", "clone")
