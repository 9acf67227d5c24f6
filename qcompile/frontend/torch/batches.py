"""Reads a network's inputs out of data in the forms that people have."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from qcompile.errors import QCompileError

Shapes = Sequence[tuple[int, ...]]
Batch = tuple[Tensor, ...]
"""One float32 tensor for each of the network's inputs."""

BATCH_SIZE = 64
"""For data that does not come in batches."""


def input_batches(data: Any, shapes: Shapes) -> Iterator[Batch]:
    """The inputs in `data`, for a network whose samples have these shapes.

    `data` is one array of samples, a `Dataset`, or an iterable such as a `DataLoader`. Each of its
    items is a batch or a single sample: an array, a tuple that starts with the inputs, or a dict.
    Labels are ignored. Samples that hold NaN or infinity are left out, and data with no other
    sample is refused.
    """
    kept = left_out = 0
    for batch in _batches(data, shapes):
        finite = torch.stack([x.isfinite().flatten(1).all(1).cpu() for x in batch]).all(0)
        kept, left_out = kept + int(finite.sum()), left_out + int((~finite).sum())
        if finite.any():
            yield batch if finite.all() else tuple(x[finite] for x in batch)
    if not kept:
        cause = "every sample holds NaN or infinity" if left_out else "it holds no samples"
        raise QCompileError(f"the data cannot be used: {cause}")
    if left_out:
        message = f"left out {left_out} of {kept + left_out} samples, which hold NaN or infinity"
        warnings.warn(message, stacklevel=2)


def _batches(data: Any, shapes: Shapes) -> Iterator[Batch]:
    if _is_one_item(data, shapes):
        whole = _inputs(data, shapes)
        if not _is_sample(whole, shapes):
            yield from zip(*(x.split(BATCH_SIZE) for x in whole), strict=True)
            return
        data = [data]
    items = (_inputs(item, shapes) for item in _items(data))
    for are_samples, run in groupby(items, lambda inputs: _is_sample(inputs, shapes)):
        if not are_samples:
            yield from run
        while samples := list(islice(run, BATCH_SIZE)):
            yield tuple(map(torch.stack, zip(*samples, strict=True)))


def _is_one_item(data: Any, shapes: Shapes) -> bool:
    """True for `images` and for `(images, labels)`, but not for a list of batches."""
    if not isinstance(data, tuple | list):
        return isinstance(data, Tensor | np.ndarray | Mapping)
    arrays = all(isinstance(item, Tensor | np.ndarray) for item in data)
    return bool(data) and arrays and (len(shapes) > 1 or data[0].ndim != data[-1].ndim)


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        indexed: Any = data
        return (indexed[index] for index in range(len(indexed)))
    try:
        return iter(data)
    except TypeError:
        raise QCompileError(f"expected batches of inputs, not {type(data).__name__}") from None


def _inputs(item: Any, shapes: Shapes) -> Batch:
    if isinstance(item, Mapping):
        fields = [field for field in item.values() if _has_a_shape_of(field, shapes)]
        if len(fields) != len(shapes):
            keys = ", ".join(map(repr, item))
            raise QCompileError(f"cannot tell which of {keys} the network takes; give only those")
    else:
        fields = list(item) if isinstance(item, tuple | list) else [item]
    if len(shapes) > 1 and fields and isinstance(fields[0], tuple | list):
        fields = list(chain(fields[0], fields[1:]))  # ((first input, second input), label)
    inputs = tuple(map(_as_floats, fields[: len(shapes)]))
    is_batch = [x.dim() - 1 for x in inputs] == [len(shape) for shape in shapes]
    if not (is_batch or _is_sample(inputs, shapes)):
        wanted = " and ".join(map(str, shapes))
        found = " and ".join(str(tuple(x.shape)) for x in inputs) or "nothing"
        raise QCompileError(f"the network takes samples of shape {wanted}; the data holds {found}")
    return inputs


def _has_a_shape_of(field: Any, shapes: Shapes) -> bool:
    shape = tuple(getattr(field, "shape", ()))
    return shape in shapes or shape[1:] in shapes


def _is_sample(inputs: Batch, shapes: Shapes) -> bool:
    return [tuple(x.shape) for x in inputs] == list(shapes)


def _as_floats(field: Any) -> Tensor:
    if not isinstance(field, Tensor | np.ndarray):
        raise QCompileError(f"inputs must be tensors or arrays, not {type(field).__name__}")
    x = field if isinstance(field, Tensor) else torch.from_numpy(field.copy())
    if not x.is_floating_point():
        raise QCompileError(
            f"inputs must be floats, not {x.dtype}; scale and normalise them as for training"
        )
    return x.float()
