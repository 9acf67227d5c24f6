"""Fits starting weights to other classes, or to images of another number of channels."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

from qcompile.data import Data
from qcompile.data.classes import are_comparable, find_classes, listed
from qcompile.errors import QCompileError
from qcompile.training.initial import Initial

log = logging.getLogger(__name__)


def in_initial_order(data: Data, initial: Initial, only_calibrates: bool) -> Data:
    """With as many classes as the starting run had, give each the output that it had there.

    Classes of new names take the outputs that are left, in order; so one renamed keeps its own.
    """
    if not are_comparable(data, initial.classes):
        return data
    places = find_classes(data.classes, initial.classes)
    new = [name for name, place in zip(data.classes, places, strict=True) if place is None]
    is_same_count = len(places) == len(initial.classes)
    if only_calibrates and len(new) > (1 if is_same_count else 0):
        raise QCompileError(
            f"{initial.source} was not trained on the classes {listed(new)}; "
            "give them the names that it knows, or train for some epochs"
        )
    if not is_same_count:
        return data
    left = [place for place in range(len(places)) if place not in places]
    if len(new) == 1:
        log.info("class %s starts from the weights of %s", new[0], initial.classes[left[0]])
    numbers = [left.pop(0) if place is None else place for place in places]
    classes = [name for _, name in sorted(zip(numbers, data.classes, strict=True))]
    return data.renumbered(numbers, classes)


def fit_classes(
    given: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    known: Sequence[str],
    classes: Sequence[str],
) -> dict[str, Tensor]:
    """With another number of classes, copy the rows of those that `known` names too.

    A tensor has rows for classes if one axis differs, in the ratio of the two counts. A detector
    has such rows for each of its anchors.
    """
    fitted = dict(given)
    places = find_classes(classes, known)
    shared = {new: old for new, old in enumerate(places) if old is not None}
    for key in given.keys() & own.keys() if shared else ():
        source, target = given[key], own[key]
        axes = _differing_axes(source, target)
        if len(axes) != 1:
            continue
        repeats, rest = divmod(source.shape[axes[0]], len(known))
        if not rest and target.shape[axes[0]] == repeats * len(classes):
            fitted[key] = target.clone()
            old_rows, new_rows = (
                tensor.movedim(axes[0], 0).unflatten(0, (repeats, -1))
                for tensor in (source, fitted[key])
            )
            new_rows[:, list(shared)] = old_rows[:, list(shared.values())].to(target.dtype)
    return fitted


def fit_stem(
    given: Mapping[str, Tensor], own: Mapping[str, Tensor], channels: int
) -> dict[str, Tensor]:
    """Turn a first convolution for colour into one for grey, or back, that sees grey alike."""
    fitted = dict(given)
    key = next((key for key, tensor in own.items() if tensor.dim() == 4), "")
    if key not in given or _differing_axes(given[key], own[key]) != [1]:
        return fitted
    if own[key].shape[1] == channels and {given[key].shape[1], channels} == {1, 3}:
        fitted[key] = (given[key].sum(1, keepdim=True) / channels).expand_as(own[key])
    return fitted


def _differing_axes(first: Tensor, second: Tensor) -> list[int]:
    if first.dim() != second.dim():
        return []
    return [axis for axis in range(first.dim()) if first.shape[axis] != second.shape[axis]]
