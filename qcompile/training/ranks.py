"""This process's place among those that `torchrun` started. Alone, it is rank 0 of 1."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from qcompile.training.devices import as_current, choose_device

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's device and rank, and its exchanges with the other ranks."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes the run."""
        return self.rank == 0

    def averaging_gradients(self, module: nn.Module) -> nn.Module:
        """`module`, wrapped so that a backward pass averages its gradients over the ranks."""
        if self.count == 1:
            return module
        return DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)

    def share_buffers(self, module: nn.Module) -> None:
        """Give every rank the leader's buffers."""
        if self.count == 1:
            return
        by_type: dict[torch.dtype, list[torch.Tensor]] = {}
        for buffer in module.buffers():
            by_type.setdefault(buffer.dtype, []).append(buffer)
        for buffers in by_type.values():
            joined = torch.cat([buffer.flatten() for buffer in buffers])
            distributed.broadcast(joined, src=0)
            for buffer, part in zip(
                buffers, joined.split([b.numel() for b in buffers]), strict=True
            ):
                buffer.copy_(part.view(buffer.shape))

    def from_leader(self, value: T) -> T:
        """The leader's `value`."""
        holder: list[Any] = [value]
        if self.count > 1:
            distributed.broadcast_object_list(holder)
        return holder[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in order."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        """Return once every rank has come here."""
        self.mean(0)

    def mean(self, *values: float) -> list[float]:
        """The mean of each value over the ranks."""
        if self.count == 1:
            return list(values)
        totals = torch.tensor(values, device=self.device)
        distributed.all_reduce(totals)
        return (totals / self.count).tolist()


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    """Choose this process's device, and meet the other ranks if there are any."""
    device = choose_device(device_name)
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    if device.type == "cuda" and not is_alone:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    with as_current(device), ExitStack() as stack:
        if is_alone:
            yield Ranks(device)
            return
        if not distributed.is_initialized():
            stack.enter_context(_process_group("nccl" if device.type == "cuda" else "gloo"))
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size())


@contextmanager
def _process_group(backend: str) -> Iterator[None]:
    """A group whose threads end with it. One that is still at work when Python exits aborts it.

    The threads run for as long as anything refers to the group.
    """
    # torch imports this later, when its default arguments would hold the group for good.
    import_module("torch.distributed.nn.functional")
    distributed.init_process_group(backend)
    try:
        yield
    finally:
        gc.collect()  # a finished trainer is a cycle of references, and its DDP holds the group
        distributed.destroy_process_group()
