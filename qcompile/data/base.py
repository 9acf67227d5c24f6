"""What every data set is, whatever its files look like."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from qcompile.errors import QCompileError
from qcompile.ir import Array

Augmentation = Literal["crop", "flip"]


class Split:
    """Labelled samples. Images are [channels, height, width] in [0, 1]."""

    shape: tuple[int, ...]

    def __len__(self) -> int:
        raise NotImplementedError

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        """Float32 samples and their labels; with `crop`, each randomly cropped."""
        raise NotImplementedError

    def flip(self, samples: Array, labels: Array, chosen: Array) -> None:
        """Mirror the chosen samples of a batch, in place."""
        samples[chosen] = samples[chosen][..., ::-1]

    def batches(self, size: int) -> Iterator[tuple[Array, Array]]:
        for start in range(0, len(self), size):
            yield self.load(np.arange(start, min(start + size, len(self))))


class ArraySplit(Split):
    """Samples held in memory. `full_scale` is the stored value that means 1."""

    def __init__(self, samples: Array, labels: Array, full_scale: float = 255) -> None:
        if len(samples) != len(labels):
            raise QCompileError(f"{len(samples)} samples have {len(labels)} labels")
        self.samples, self.labels, self.full_scale = samples, labels.astype(np.int64), full_scale
        self.shape = samples.shape[1:]

    def __len__(self) -> int:
        return len(self.samples)

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        samples = self.samples[indices].astype(np.float32) / np.float32(self.full_scale)
        return shifted(samples, crop) if crop else samples, self.labels[indices]


class Subset(Split):
    def __init__(self, whole: Split, indices: Array) -> None:
        self.whole, self.indices, self.shape = whole, indices, whole.shape

    def __len__(self) -> int:
        return len(self.indices)

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        return self.whole.load(self.indices[indices], crop)

    def flip(self, samples: Array, labels: Array, chosen: Array) -> None:
        self.whole.flip(samples, labels, chosen)


@dataclass(frozen=True)
class Data:
    """A data set. Only `validation` may choose a checkpoint or a setting."""

    train: Split
    test: Split
    classes: tuple[str, ...]
    validation: Split | None = None
    augment: tuple[Augmentation, ...] = ()  # what suits it, unless the recipe says otherwise
    is_pixels: bool = True  # False for samples that are ready for the model as they are
    centre: float = 1.0  # the share of an image's shorter side that evaluation keeps
    has_boxes: bool = False  # whether a label is a list of objects instead of a class

    def holding_out(self, amount: float) -> "Data":
        """With a share, or a number, of the training samples set aside for validation."""
        total = len(self.train)
        count = int(amount) if amount >= 1 else max(1, round(amount * total))
        if count >= total:
            raise QCompileError(f"cannot hold out {count} of {total} training samples")
        order = np.random.default_rng(0).permutation(total)  # the same for every seed
        train, validation = (
            Subset(self.train, np.sort(part)) for part in np.split(order, [-count])
        )
        return replace(self, train=train, validation=validation)


def numbered_classes(*labels: Array) -> tuple[str, ...]:
    return tuple(map(str, range(max(int(part.max(initial=0)) for part in labels) + 1)))


def shifted(images: Array, random: np.random.Generator) -> Array:
    """Each image moved by up to an eighth of its side: a crop from a zero-padded copy."""
    if images.ndim != 4:
        raise QCompileError(f"cannot crop samples of shape {images.shape[1:]}")
    height, width = images.shape[2:]
    margin = max(1, min(height, width) // 8)
    padded = np.pad(images, [(0, 0), (0, 0), (margin, margin), (margin, margin)])
    corners: Sequence[Array] = list(random.integers(0, 2 * margin + 1, (len(images), 2)))
    return np.stack(
        [p[:, y : y + height, x : x + width] for p, (y, x) in zip(padded, corners, strict=True)]
    )
