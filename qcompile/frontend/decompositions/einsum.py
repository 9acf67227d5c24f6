"""Says an einsum of two operands as one batched matrix product."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from qcompile.ir.types import require


class Arrangement(NamedTuple):
    """A permutation of an operand's axes, and then a reshape."""

    operand: int
    axes: list[int]
    shape: list[int]


class Product(NamedTuple):
    """`(left @ right).reshape(shape).permute(axes)` is the einsum."""

    left: Arrangement
    right: Arrangement
    shape: list[int]
    axes: list[int]


def as_product(equation: str, shapes: Sequence[Sequence[int]]) -> Product:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    require(len(shapes) == 2, "an einsum of other than two operands is not supported")
    a, b = (_labels(text, len(shape)) for text, shape in zip(given.split(","), shapes, strict=True))
    unnamed = sorted({x for x in a + b if not x.isalpha()}, key=int)
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in set(a) ^ set(b) if x.isalpha()))
    result = _labels(wanted, len(wanted.replace("...", "")) + len(unnamed))
    sides = (1, 0) if result and result[0] not in a else (0, 1)  # the batch goes on the left
    a, b, shapes = (a, b)[sides[0]], (a, b)[sides[1]], [shapes[side] for side in sides]
    summed = [x for x in a if x not in result]
    is_plain = all(len(set(x)) == len(x) for x in (a, b)) and set(summed) == set(b) - set(result)
    require(is_plain, "an einsum that takes a diagonal, or sums one operand, is not supported")

    # All other axes are broadcast, so none is merged with the batch's.
    row = [x for x in a[1:] if x not in b][-1:]
    column = [x for x in b if x not in a][-1:]
    outer = [x for x in result if x not in row + column]
    sizes = [dict(zip(x, shape, strict=True)) for x, shape in zip((a, b), shapes, strict=True)]

    def arranged(side: int, *groups: list[str]) -> Arrangement:
        labels, axes = (a, b)[side], [[x] for x in outer] + list(groups)
        order = [labels.index(x) for group in axes for x in group if x in labels]
        return Arrangement(
            sides[side], order, [prod(sizes[side].get(x, 1) for x in group) for group in axes]
        )

    made = outer + row + column
    shape = [max(size.get(x, 1) for size in sizes) for x in made]
    left, right = arranged(0, row, summed), arranged(1, summed, column)
    return Product(left, right, shape, [made.index(x) for x in result])


def _labels(text: str, rank: int) -> list[str]:
    """The axes that an ellipsis stands for are numbered from its end, as they broadcast."""
    before, ellipsis, after = text.partition("...")
    count = rank - len(before) - len(after) if ellipsis else 0
    return [*before, *map(str, range(-count, 0)), *after]
