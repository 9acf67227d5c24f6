"""What every data set is, whatever its files look like."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qcompile.common.parallel import map_ahead
from qcompile.errors import QCompileError
from qcompile.ir import Array

Augmentation = Literal["crop", "flip"]
TEST_SHARE = 0.2  # of data that comes without a test split
IGNORED = -1  # the label of a pixel that is neither learnt from nor scored


@dataclass(frozen=True)
class Reading:
    """How to read image files. Whatever is None is chosen to suit the data."""

    shape: tuple[int, ...] | None = None  # 0 channels means the images' own
    centre: float | None = None
    white_level: int | None = None
    ignore_label: int | None = None


class Split:
    """Labelled samples. Images are [channels, height, width] in [0, 1]."""

    shape: tuple[int, ...]
    paths: Sequence[Path] = ()
    """Each sample's image, for a split that reads files."""

    def __len__(self) -> int:
        raise NotImplementedError

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        """Float32 samples and their labels; with `crop`, each randomly cropped."""
        raise NotImplementedError

    def flip(self, samples: Array, labels: Array, chosen: Array) -> None:
        """Mirror the chosen samples of a batch, in place."""
        samples[chosen] = samples[chosen][..., ::-1]

    def renumber(self, labels: Array, numbers: Array) -> Array:
        """A batch's labels, with each class `n` replaced by `numbers[n]`."""
        return np.where(labels < 0, labels, numbers[labels])

    def batches(self, size: int) -> Iterator[tuple[Array, Array]]:
        """Every sample in order. Files are decoded ahead, on other threads."""
        starts = range(0, len(self), size)
        indices = (np.arange(start, min(start + size, len(self))) for start in starts)
        return map_ahead(self.load, indices) if self.paths else map(self.load, indices)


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
    """The samples of `whole` that are at `indices`."""

    def __init__(self, whole: Split, indices: Array) -> None:
        self.whole, self.indices, self.shape = whole, indices, whole.shape
        self.paths = [whole.paths[index] for index in indices] if whole.paths else ()

    def __len__(self) -> int:
        return len(self.indices)

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        return self.whole.load(self.indices[indices], crop)

    def flip(self, samples: Array, labels: Array, chosen: Array) -> None:
        self.whole.flip(samples, labels, chosen)

    def renumber(self, labels: Array, numbers: Array) -> Array:
        return self.whole.renumber(labels, numbers)


class Renumbered(Subset):
    """All of `whole`, with each class `n` labelled `numbers[n]`."""

    def __init__(self, whole: Split, numbers: Array) -> None:
        super().__init__(whole, np.arange(len(whole)))
        self.numbers = numbers

    def load(self, indices: Array, crop: np.random.Generator | None = None) -> tuple[Array, Array]:
        samples, labels = self.whole.load(indices, crop)
        return samples, self.renumber(labels, self.numbers)


@dataclass(frozen=True)
class Data:
    """A data set. Only `validation` may choose a checkpoint or a setting."""

    train: Split
    test: Split
    classes: tuple[str, ...]
    validation: Split | None = None
    augment: tuple[Augmentation, ...] = ()  # used unless the recipe names its own
    is_pixels: bool = True  # False for samples that are ready for the model as they are
    centre: float = 1.0  # the share of an image's shorter side that evaluation keeps
    task: str = "classification"  # the name of the task that its labels are for
    has_class_names: bool = False  # whether even a class called "7" is a name, not a position
    white_level: int | None = None  # the value of white in its images of more than 8 bits
    ignore_label: int | None = None  # the value in its masks that means unlabelled
    unsplit: Split | None = None  # all the images, if they came without a test split

    @classmethod
    def of_files(cls, splits: Sequence[Split], classes: Sequence[str], **fields: Any) -> "Data":
        """From the training images, maybe validation images, and test images."""
        validation = splits[1] if len(splits) > 2 else None
        return cls(splits[0], splits[-1], tuple(classes), validation, ("crop", "flip"), **fields)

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

    def renumbered(self, numbers: Sequence[int], classes: Sequence[str]) -> "Data":
        """With other `classes`, among which each present class has its place in `numbers`."""
        splits = {name: getattr(self, name) for name in ("train", "test", "validation", "unsplit")}
        changed: dict[str, Any] = {
            name: Renumbered(split, np.array(numbers)) for name, split in splits.items() if split
        }
        return replace(self, classes=tuple(classes), **changed)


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
