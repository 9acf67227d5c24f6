"""Divides the samples into those that fit the layers and those that judge the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from qcompile.errors import QCompileError
from qcompile.ir import Graph
from qcompile.ir.types import channels_last_shape
from qcompile.post_training.frontier import Frontier, Stash

HELD_OUT_EVERY = 5
LEAST_SAMPLES = 2 * HELD_OUT_EVERY
VALUES_PER_BATCH, LARGEST_BATCH = 1 << 22, 16  # the values are those of the largest tensor
SMALLEST_PHOTO, SMALLEST_CROP = 32, 0.6


@dataclass(frozen=True)
class Samples:
    """Every fifth sample is held out. Both parts stand at the graph's inputs."""

    fitting: Frontier
    held_out: Frontier

    @classmethod
    def of(cls, graph: Graph, batches: Iterable[Sequence[Tensor]], most: int) -> "Samples":
        """From the first `most` samples of batches in PyTorch's axis order."""
        largest = max(node.type.pixels * node.type.channels for node in graph.nodes)
        size = min(LARGEST_BATCH, max(1, VALUES_PER_BATCH // largest))
        parts = [[Stash() for _ in graph.inputs] for _ in range(2)]
        waiting: list[list[Sequence[Tensor]]] = [[], []]

        def flush(part: int) -> None:
            for stash, tensors in zip(parts[part], zip(*waiting[part], strict=True), strict=False):
                stash.append(torch.stack(tensors))
            waiting[part].clear()

        count = 0
        for count, sample in enumerate(islice(_one_by_one(graph, batches), most), start=1):
            part = int(count % HELD_OUT_EVERY == 0)
            waiting[part].append(sample)
            if len(waiting[part]) == size:
                flush(part)
        if count < LEAST_SAMPLES:
            raise QCompileError(
                f"quantizing needs at least {LEAST_SAMPLES} samples, and about 100 to do well; "
                f"got {count}"
            )
        flush(0)
        flush(1)
        return cls(*(Frontier(graph, 0, dict(zip(graph.inputs, x, strict=True))) for x in parts))


def _one_by_one(graph: Graph, batches: Iterable[Sequence[Tensor]]) -> Iterator[Sequence[Tensor]]:
    for batch in batches:
        found = [tuple(x.shape[1:]) for x in batch]
        if found != list(graph.input_shapes):
            wanted, given = (" and ".join(map(str, x)) for x in (graph.input_shapes, found))
            raise QCompileError(f"the model takes samples of shape {wanted}; the data has {given}")
        yield from zip(*map(_channels_last, batch), strict=True)


def _channels_last(batch: Tensor) -> Tensor:
    """A copy, since a loader may reuse its buffer."""
    height, width, channels = channels_last_shape(tuple(batch.shape[1:]))
    planar = batch.detach().cpu().reshape(len(batch), channels, height, width)
    return planar.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)


def with_more_views(samples: Frontier, views: int) -> Frontier:
    """Each batch of colour photos is followed by mirrored and zoomed copies, `views` in all.

    Other samples are left as they are, since such copies might be nothing like real ones.
    """
    (height, width, channels), *others = (node.type.shape for node in samples.graph.inputs)
    if others or channels != 3 or min(height, width) < SMALLEST_PHOTO or views <= 1:
        return samples
    random, (photos,) = torch.Generator().manual_seed(0), samples.values.values()

    def view(batch: Tensor, number: int) -> Tensor:
        batch = batch.flip(2) if number % 2 else batch
        return _zoomed(batch, random) if number else batch

    batches = ([view(batch, number)] for batch in photos for number in range(views))
    return Frontier.at_inputs(samples.graph, batches)


def _zoomed(photos: Tensor, random: torch.Generator) -> Tensor:
    planar = photos.permute(0, 3, 1, 2)
    share = SMALLEST_CROP + (1 - SMALLEST_CROP) * torch.rand(len(photos), 1, 1, generator=random)
    shift = (1 - share) * (2 * torch.rand(len(photos), 2, 1, generator=random) - 1)
    transform = torch.cat([torch.eye(2) * share, shift], 2)
    grid = functional.affine_grid(transform, list(planar.shape), align_corners=False)
    zoomed = functional.grid_sample(planar, grid, "bicubic", "border", align_corners=False)
    return zoomed.permute(0, 2, 3, 1)
