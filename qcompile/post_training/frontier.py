"""Moves all samples through a graph together, a few nodes at a time, in bounded memory."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import IO

import torch
from torch import Tensor

from qcompile.common.integers import ceil_div
from qcompile.ir import Graph, Node, ops
from qcompile.post_training.execution import Substitutes, run_nodes

MOST_BYTES_IN_MEMORY = 96 << 20


class Stash:
    """One tensor's batches. Those beyond the first few wait in a temporary file."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []
        self._written: list[tuple[int, torch.Size, torch.dtype]] = []
        self._bytes = 0
        self.samples = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="qcompile-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, batch: Tensor) -> None:
        batch = batch.contiguous()
        self.samples += len(batch)
        self._bytes += batch.nbytes
        if self._bytes <= MOST_BYTES_IN_MEMORY:
            self._held.append(batch)
        else:
            self._written.append((self._file.seek(0, 2), batch.shape, batch.dtype))
            self._file.write(batch.numpy().data)

    def __len__(self) -> int:
        return len(self._held) + len(self._written)

    def __getitem__(self, index: int) -> Tensor:
        if index < len(self._held):
            return self._held[index]
        offset, shape, dtype = self._written[index - len(self._held)]
        batch = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        self._file.readinto(batch.numpy().data)  # type: ignore[attr-defined]
        return batch

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))


@dataclass(frozen=True)
class Frontier:
    """For every sample, the values from before `graph.nodes[position]` that are still needed."""

    graph: Graph
    position: int
    values: Mapping[Node, Stash]

    @classmethod
    def at_inputs(cls, graph: Graph, batches: Iterable[Iterable[Tensor]]) -> "Frontier":
        """Each batch has a tensor for each of the graph's inputs."""
        values = {node: Stash() for node in graph.inputs}
        for batch in batches:
            for stash, tensor in zip(values.values(), batch, strict=True):
                stash.append(tensor)
        return cls(graph, 0, values)

    @property
    def batches(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def samples(self) -> int:
        return next(iter(self.values.values())).samples

    def first(self, samples: int) -> "Frontier":
        """The fewest leading batches that hold so many samples, or all of them."""
        size = len(next(iter(self.values.values()))[0])
        return self.subset(range(min(self.batches, ceil_div(samples, size))))

    def subset(self, batches: Sequence[int]) -> "Frontier":
        values = {node: Stash() for node in self.values}
        for node, index in product(values, batches):
            values[node].append(self.values[node][index])
        return Frontier(self.graph, self.position, values)

    def run_batch(self, index: int, stop: int, substitutes: Substitutes) -> dict[Node, Tensor]:
        """What one batch adds to the frontier on its way to position `stop`."""
        nodes = self.graph.nodes[self.position : stop]
        nodes = tuple(node for node in nodes if not isinstance(node.op, ops.Input))
        read = {source for node in nodes for source in node.inputs}
        sources = [node for node in self.values if node in read] or list(self.values)
        known = {node: self.values[node][index] for node in sources}
        wanted = [node for node in needed_after(self.graph, stop) if node not in self.values]
        return run_nodes(nodes, known, wanted, substitutes)

    @torch.no_grad()
    def advanced(self, stop: int, substitutes: Substitutes | None = None) -> "Frontier":
        if stop == self.position:
            return self
        needed = needed_after(self.graph, stop)
        values = {node: self.values[node] if node in self.values else Stash() for node in needed}
        for index in range(self.batches):
            for node, value in self.run_batch(index, stop, substitutes or {}).items():
                values[node].append(value)
        return Frontier(self.graph, stop, values)

    def outputs(self, substitutes: Substitutes | None = None) -> list[Stash]:
        end = self.advanced(len(self.graph.nodes), substitutes)
        return [end.values[node] for node in self.graph.outputs]


def needed_after(graph: Graph, position: int) -> list[Node]:
    """The inputs and earlier nodes that the nodes from `position` on, or the caller, will read."""
    read = {source for node in graph.nodes[position:] for source in node.inputs}
    read.update(graph.outputs)
    available = dict.fromkeys((*graph.inputs, *graph.nodes[:position]))
    return [node for node in available if node in read]
