"""Matches a data set's classes to those of a model."""

from collections.abc import Sequence

from qcompile.data.base import Data
from qcompile.errors import QCompileError

MOST_NAMED = 10


def find_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Each name's place in `known`, or None. Case matters only where it tells two apart."""
    exact = {name: place for place, name in enumerate(known)}
    taken = set(names)
    folded = {name.casefold(): place for name, place in exact.items() if name not in taken}
    return [exact.get(name, folded.get(name.casefold())) for name in names]


def are_comparable(data: Data, known: Sequence[str]) -> bool:
    """False if one side has names and the other only positions, so that only order can match."""
    if not known:
        return False
    if _are_numbers(known):
        return _are_numbers(data.classes)
    return data.has_class_names or not _are_numbers(data.classes)


def in_models_order(data: Data, known: Sequence[str], count: int) -> Data:
    """`data` with the labels of a model that has `count` classes, which `known` may name."""
    names = data.classes
    if tuple(known) == names:
        return data
    classes = known or list(map(str, range(count)))
    if are_comparable(data, known):
        places = find_classes(names, known)
        if unknown := [name for name, place in zip(names, places, strict=True) if place is None]:
            raise QCompileError(f"the model was not trained on the classes {listed(unknown)}")
        return data.renumbered([place for place in places if place is not None], classes)
    is_ambiguous = _are_numbers(names) and list(names) != sorted(names, key=int)  # 10 before 2
    if len(names) == len(classes) and not is_ambiguous:
        return data.renumbered(range(len(names)), classes)
    if _are_numbers(names) and not is_ambiguous and max(map(int, names)) < len(classes):
        return data.renumbered(list(map(int, names)), classes)
    raise QCompileError(
        f"nothing says which of the model's {len(classes)} classes are the data's {listed(names)}; "
        "name the model's with `build --classes`"
    )


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + (", ..." if names[MOST_NAMED:] else "")


def _are_numbers(names: Sequence[str]) -> bool:
    return all(map(str.isdecimal, names))
