"""How pixels become a model's input. It is stored with the model, and never guessed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from qcompile.common.integers import ceil_div
from qcompile.data.base import Data
from qcompile.errors import QCompileError
from qcompile.ir import Array

MEASURED_SAMPLES, MEASURED_AT_ONCE = 2000, 50
LARGEST_STATISTIC = 2  # one above this was surely meant for pixels of 0 to 255

Statistic = float | Sequence[float]
"""One number for all channels, or one for each."""


@dataclass(frozen=True)
class Preprocess:
    """Keep an image's `centre`, resize it, scale to [0, 1], subtract `mean`, divide by `std`."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    centre: float = 1.0
    floats_are_ready: bool = False
    """True if a data set of floats goes to the model as it is, and only pixels are normalised."""
    white_level: int | None = None
    """The value of white in image files of more than 8 bits, if the model was trained on any."""

    def __post_init__(self) -> None:
        counts = {len(self.mean), len(self.std)}
        paired = 0 not in counts and len(counts - {1}) <= 1
        if not (paired and np.isfinite([*self.mean, *self.std]).all() and all(self.std)):
            raise QCompileError(f"the mean {self.mean} and std {self.std} cannot normalise pixels")

    @classmethod
    def measure(cls, data: Data) -> "Preprocess":
        """Statistics of each channel, from evenly spaced training images."""
        indices = np.unique(np.linspace(0, len(data.train) - 1, MEASURED_SAMPLES).astype(int))
        moments = np.zeros((2, data.train.shape[0]))
        for part in np.array_split(indices, ceil_div(len(indices), MEASURED_AT_ONCE)):
            pixels = data.train.load(part)[0].reshape(len(part), moments.shape[1], -1)
            moments += [(pixels**power).mean(2).sum(0) / len(indices) for power in (1, 2)]
        std = np.sqrt(np.maximum(moments[1] - moments[0] ** 2, 1e-4))
        return cls(tuple(moments[0].round(4).tolist()), tuple(std.round(4).tolist()), data.centre)

    @classmethod
    def stored_in(cls, metadata: Mapping[str, Any]) -> "Preprocess | None":
        """None if the model does not know its preprocessing."""
        stored = metadata.get("preprocess")
        if not stored:
            return None
        mean, std = tuple(stored["mean"]), tuple(stored["std"])
        # The defaults are what the first release, which stored neither, always did.
        floats_are_ready = stored.get("floats_are_ready", False)
        return cls(mean, std, stored["centre"], floats_are_ready, stored.get("white_level", 65535))

    @classmethod
    def required(cls, metadata: Mapping[str, Any]) -> "Preprocess":
        """The stored preprocessing, for a caller that has images and cannot do without it."""
        if preprocess := cls.stored_in(metadata):
            return preprocess
        raise QCompileError(
            "the model does not know how pixels become its input, so it takes only ready floats; "
            "give --mean and --std (mean= and std= in Python), here or to `build`. "
            "For pixels that are only divided by 255, they are --mean 0 --std 1"
        )

    def with_statistics(self, mean: Statistic | None, std: Statistic | None) -> "Preprocess":
        """With whichever of the two is given in place of its own."""
        return replace(
            self,
            mean=self.mean if mean is None else _numbers("mean", mean),
            std=self.std if std is None else _numbers("std", std),
        )

    def check_suits_pixels(self) -> None:
        if max(*self.mean, *self.std) > LARGEST_STATISTIC:
            raise QCompileError(
                f"the mean {self.mean} and std {self.std} are of pixels in [0, 1]; "
                "divide those meant for 0 to 255 by 255"
            )

    def __call__(self, pixels: Array) -> Array:
        """Normalise a batch of pixels in [0, 1]."""
        if not {len(self.mean), len(self.std)} <= {1, pixels.shape[1]}:
            raise QCompileError(f"mean and std do not suit images of {pixels.shape[1]} channels")
        mean, std = (
            np.array(values, np.float32).reshape(-1, *[1] * (pixels.ndim - 2))
            for values in (self.mean, self.std)
        )
        return (pixels - mean) / std


def with_statistics(
    metadata: Mapping[str, Any], mean: Statistic | None, std: Statistic | None
) -> Mapping[str, Any]:
    """A model's metadata, with the mean and deviation that its user gave, if any."""
    if mean is None and std is None:
        return metadata
    stored = Preprocess.stored_in(metadata) or Preprocess(floats_are_ready=True)
    given = stored.with_statistics(mean, std)
    given.check_suits_pixels()
    return {**metadata, "preprocess": asdict(given)}


def _numbers(name: str, given: Statistic) -> tuple[float, ...]:
    try:
        return tuple(np.asarray(given, float).ravel().tolist())
    except (TypeError, ValueError):
        raise QCompileError(f"{name} is one number, or one a channel, not {given!r}") from None
