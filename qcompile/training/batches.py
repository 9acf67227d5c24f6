"""Training batches that depend on the seed and the step alone, so that any step can be resumed."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from qcompile.data import Preprocess, Split
from qcompile.data.base import Augmentation
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.training.devices import seed_device
from qcompile.training.ranks import Ranks

_ORDER, _STEP, _SAMPLE, _TORCH = range(4)  # separate random streams


class Batches(Dataset[Any]):
    """A data set whose item `n` is this rank's share of the batch for step `n`."""

    def __init__(
        self,
        split: Split,
        preprocess: Preprocess,
        augment: Sequence[Augmentation],
        size: int,
        seed: int,
        ranks: Ranks,
    ) -> None:
        if len(split) < 2:
            raise QCompileError(f"cannot train on {len(split)} samples")
        self.split, self.preprocess, self.augment, self.seed = split, preprocess, augment, seed
        self.size, self.ranks = min(size, len(split)), ranks
        if ranks.count > 1 and self.size < 2 * ranks.count:
            raise QCompileError(f"{ranks.count} ranks cannot share a batch of {self.size}")
        self.per_epoch = len(split) // self.size  # a short last batch would upset BatchNorm
        self._shuffled = -1, np.arange(0)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor] | QCompileError:
        """An error is returned, since one raised in a worker gains a traceback in its message."""
        epoch, position = divmod(step, self.per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, self._random(_ORDER, epoch).permutation(len(self.split))
        indices = self._shuffled[1][position * self.size :][: self.size]
        try:
            rank, count = self.ranks.rank, self.ranks.count
            return self._load(indices[rank::count], self._random(_STEP, step * count + rank))
        except QCompileError as error:
            return error

    def stream(self, steps: range, workers: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of each step's batch."""
        loader = DataLoader(
            self, None, sampler=steps, num_workers=workers, worker_init_fn=_leave_process_group
        )
        for batch in loader:
            if isinstance(batch, QCompileError):
                raise batch
            yield batch[0], batch[1]

    def seed_torch(self, step: int) -> None:
        """Seed what dropout and the like draw from."""
        seed = int(self._random(_TORCH, step * self.ranks.count + self.ranks.rank).integers(2**63))
        seed_device(self.ranks.device, seed)

    def sample(self, count: int, step: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Up to `count` extra batches, the same on every rank. They do not disturb training's."""
        random = self._random(_SAMPLE, step)
        order = random.permutation(len(self.split))
        for position in range(min(count, self.per_epoch)):
            yield self._load(order[position * self.size :][: self.size], random)

    def _load(self, indices: Array, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        # A user's Dataset may augment with PyTorch's generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(random.integers(2**63)))
            samples, labels = self.split.load(indices, random if "crop" in self.augment else None)
        if "flip" in self.augment:
            self.split.flip(samples, labels, random.random(len(samples)) < 0.5)
        return torch.from_numpy(self.preprocess(samples)), torch.from_numpy(labels)

    def _random(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, index])


def _leave_process_group(worker: int) -> None:
    """A signal to the whole job must not kill a worker before the trainer has saved."""
    os.setpgrp()
