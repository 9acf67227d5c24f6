"""How pixels become a model's input. It is stored with the model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from qcompile.data.base import Data
from qcompile.errors import QCompileError
from qcompile.ir import Array

MEASURED_SAMPLES = 2000


@dataclass(frozen=True)
class Preprocess:
    """Keep an image's `centre`, resize it, scale to [0, 1], subtract `mean`, divide by `std`."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    centre: float = 1.0

    def __post_init__(self) -> None:
        paired = 1 in (len(self.mean), len(self.std)) or len(self.mean) == len(self.std)
        if not (paired and np.isfinite([*self.mean, *self.std]).all() and all(self.std)):
            raise QCompileError(f"the mean {self.mean} and std {self.std} cannot normalise pixels")

    @classmethod
    def measure(cls, data: Data) -> "Preprocess":
        """Statistics of each channel, from evenly spaced training images."""
        if not data.is_pixels:
            return cls()
        indices = np.unique(np.linspace(0, len(data.train) - 1, MEASURED_SAMPLES).astype(int))
        moments = np.zeros((2, data.train.shape[0]))
        for part in np.array_split(indices, -(-len(indices) // 50)):
            pixels = data.train.load(part)[0].reshape(len(part), moments.shape[1], -1)
            moments += [(pixels**power).mean(2).sum(0) / len(indices) for power in (1, 2)]
        std = np.sqrt(np.maximum(moments[1] - moments[0] ** 2, 1e-4))
        return cls(tuple(moments[0].round(4).tolist()), tuple(std.round(4).tolist()), data.centre)

    @classmethod
    def stored_in(cls, metadata: Mapping[str, Any]) -> "Preprocess":
        stored = metadata.get("preprocess") or asdict(cls())
        return cls(tuple(stored["mean"]), tuple(stored["std"]), stored["centre"])

    def __call__(self, pixels: Array) -> Array:
        if not {len(self.mean), len(self.std)} <= {1, pixels.shape[1]}:
            raise QCompileError(f"mean and std do not suit images of {pixels.shape[1]} channels")
        mean, std = (
            np.array(values, np.float32).reshape(-1, *[1] * (pixels.ndim - 2))
            for values in (self.mean, self.std)
        )
        return (pixels - mean) / std
