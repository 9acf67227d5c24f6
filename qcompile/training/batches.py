"""Training batches that depend on the seed and the step alone, so that any step can be resumed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from qcompile.data import Preprocess, Split
from qcompile.data.base import Augmentation, flipped
from qcompile.errors import QCompileError
from qcompile.ir import Array

_ORDER, _STEP, _SAMPLE = range(3)  # separate random streams


class Batches(Dataset[Any]):
    def __init__(
        self,
        split: Split,
        preprocess: Preprocess,
        augment: Sequence[Augmentation],
        size: int,
        seed: int,
    ) -> None:
        if len(split) < 2:
            raise QCompileError(f"cannot train on {len(split)} samples")
        self.split, self.preprocess, self.augment, self.seed = split, preprocess, augment, seed
        self.size = min(size, len(split))
        self.per_epoch = len(split) // self.size  # a short last batch would upset BatchNorm
        self._shuffled = -1, np.arange(0)

    def __getitem__(self, step: int) -> tuple[Tensor, Tensor] | QCompileError:
        """A worker returns its error; raised, it would reach the user wrapped in a traceback."""
        epoch, position = divmod(step, self.per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, self._random(_ORDER, epoch).permutation(len(self.split))
        indices = self._shuffled[1][position * self.size :][: self.size]
        try:
            return self._load(indices, self._random(_STEP, step))
        except QCompileError as error:
            return error

    def stream(self, steps: range, workers: int) -> Iterator[tuple[Tensor, Tensor]]:
        # Its own generator, or starting the loader would draw from the one that dropout uses.
        loader = DataLoader(
            self, None, sampler=steps, num_workers=workers, generator=torch.Generator()
        )
        for batch in loader:
            if isinstance(batch, QCompileError):
                raise batch
            yield batch[0], batch[1]

    def sample(self, count: int, step: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Up to an epoch of batches, drawn apart from those that the steps use."""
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
            samples = flipped(samples, random)
        return torch.from_numpy(self.preprocess(samples)), torch.from_numpy(labels)

    def _random(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, index])
