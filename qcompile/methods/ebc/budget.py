"""How many weights each layer keeps, as a run goes on."""

from collections.abc import Sequence

FIRST_SURPLUS = 4  # times the final number of weights
PRUNED_BY = 0.6  # of the run


def total_at(progress: float, final: float) -> float:
    """The number of weights to keep in all, which falls fast at first and then levels off."""
    return final * FIRST_SURPLUS ** (max(0, 1 - progress / PRUNED_BY) ** 2)


def share_out(total: float, sizes: Sequence[int], boosts: Sequence[float]) -> list[int]:
    """Divide `total` among layers, by the cube root of each one's size times its boost.

    A layer keeps at least one weight. What a small layer has no room for goes to the others.
    """
    claims = [size ** (1 / 3) * boost for size, boost in zip(sizes, boosts, strict=True)]
    unserved, counts = sum(claims), [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: sizes[index] / claims[index]):
        counts[index] = max(1, min(sizes[index], int(total * claims[index] / unserved + 1e-6)))
        total, unserved = total - counts[index], unserved - claims[index]
    return counts
