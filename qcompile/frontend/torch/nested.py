"""Arguments and outputs that are nested in tuples, lists, dicts and slices."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    """The same structure, with `function` applied to each leaf."""
    return map_aggregate(structure, function)


def leaves(structure: Any) -> list[Any]:
    """The leaves in order; a dict's come in the order of its keys."""
    found: list[Any] = []
    map_leaves(found.append, structure)
    return found


def with_leaves(structure: Any, replacements: list[Any]) -> Any:
    """The same structure, holding `replacements` in the order of `leaves`."""
    remaining = iter(replacements)
    return map_leaves(lambda _: next(remaining), structure)


def tensors_in(structure: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(structure) if isinstance(leaf, Tensor)]
