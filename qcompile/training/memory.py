"""Keeps training within the machine's memory, and explains when it does not fit."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from math import inf, prod
from pathlib import Path

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.training.recipe import Recipe

PIXELS_PER_BATCH = 32 * 224 * 224
RESERVED_BYTES = 100 << 20
MEMINFO, CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")


def choose_batch_size(recipe: Recipe, shape: tuple[int, ...]) -> int:
    """The recipe's own; or the default, halved until a batch of large images suits a laptop."""
    size = recipe.batch_size
    if "batch_size" not in recipe.model_fields_set:
        while size > 2 and size * prod(shape[1:]) > PIXELS_PER_BATCH:
            size //= 2
    return size


@contextmanager
def explaining_exhaustion(batch_size: int) -> Iterator[None]:
    """Turn an allocator's failure into a message that names the setting to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU, PyTorch has no exception class of its own for this.
        says_so = re.search(
            r"allocate memory|bad_alloc|out of memory|create a primitive$", str(error)
        )
        if not (says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise QCompileError(
            f"out of memory with a batch of {batch_size}; try --set "
            f"batch_size={max(2, batch_size // 2)}, or a smaller image_size"
        ) from None


def watching_memory() -> AbstractContextManager[object]:
    """Raise `MemoryError` when what a forward pass saves for its gradients nearly fills memory.

    Linux grants more memory than it has and then kills the process, which could say nothing.
    """

    def check(tensor: Tensor) -> Tensor:
        # The next layer's output and gradients will be of about this tensor's size.
        if tensor.is_cpu and available_bytes() < RESERVED_BYTES + 3 * tensor.nbytes:
            raise MemoryError
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(check, lambda tensor: tensor)


def available_bytes() -> float:
    """What the machine, and any container, can still give; infinite where they do not say."""
    available = inf
    with suppress(OSError, KeyError):
        kilobytes = _read_counts(MEMINFO)
        available = 1024 * (kilobytes["MemAvailable"] + kilobytes["SwapFree"])
    with suppress(OSError, KeyError, ValueError):  # an unlimited container's limit reads "max"
        limit = int((CGROUP / "memory.max").read_text())
        available = min(available, limit - _read_counts(CGROUP / "memory.stat")["anon"])
    return available


def _read_counts(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(?m)^(\w+):? +(\d+)", path.read_text())}
