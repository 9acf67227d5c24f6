"""Directed acyclic graphs over a layer's channels, as matrices [teacher, student]."""

import torch
from torch import Tensor


def reachable(edges: Tensor) -> Tensor:
    """Whether a path, maybe an empty one, leads from each channel to each other."""
    paths = (edges != 0) | torch.eye(len(edges), dtype=torch.bool)
    while not torch.equal(longer := paths.float() @ paths.float() > 0, paths):
        paths = longer
    return paths


def open_places(edges: Tensor) -> Tensor:
    """A mask of the missing edges that could each be added without closing a cycle."""
    return (edges == 0) & ~reachable(edges).T


def without_cycles(edges: Tensor, places: Tensor) -> Tensor:
    """Go through `places`, which index the flat matrix, and keep those that close no cycle."""
    paths, kept = reachable(edges).numpy(), []
    for place in places.tolist():
        teacher, student = divmod(place, len(edges))
        if not paths[student, teacher]:
            paths[paths[:, teacher]] |= paths[student]
            kept.append(place)
    return torch.tensor(kept, dtype=torch.long)


def most_edges(channels: int, density: float) -> int:
    return min(int(density * channels * (channels - 1)), channels * (channels - 1) // 2)


def influences(most: int) -> Tensor:
    """The values that an edge's influence K can take: -3, 3, -5, 5 ... `2 * most + 1`."""
    return torch.tensor(
        [sign * (2 * n + 1) for n in range(1, most + 1) for sign in (-1, 1)], dtype=torch.int8
    )


def random_graph(
    channels: int, density: float, most_influence: int, random: torch.Generator
) -> Tensor:
    rank = torch.randperm(channels, generator=random)
    forward = (rank[:, None] < rank).flatten().nonzero()[:, 0]
    places = forward[
        torch.randperm(len(forward), generator=random)[: most_edges(channels, density)]
    ]
    choices = influences(most_influence)
    edges = torch.zeros(channels, channels, dtype=torch.int8)
    edges.view(-1)[places] = choices[torch.randint(len(choices), places.shape, generator=random)]
    return edges
