"""Tells the shapes of a PyTorch model's inputs from its data, before the model is traced."""

import inspect
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from qcompile.errors import QCompileError


def input_shapes_in(data: Any, model: nn.Module) -> tuple[list[tuple[int, ...]], Any]:
    """One sample's shape for each input; and the data again, since an iterator has been read.

    A `Dataset` holds samples. Anything else holds batches, unless its tensors have too few
    dimensions for the model's first layer.
    """
    count, is_sample = _count_inputs(model), isinstance(data, Dataset)
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        item = data[0]
    elif _is_array(data) or isinstance(data, Mapping) or (count > 1 and _holds_arrays(data)):
        item = data
    else:
        try:
            items = iter(data)
            item = next(items)
        except (TypeError, StopIteration):
            raise QCompileError(f"found no batches of inputs in {type(data).__name__}") from None
        data = chain([item], items) if isinstance(data, Iterator) else data
    inputs = list(_arrays_in(item))[:count]
    if len(inputs) < count:
        raise QCompileError(f"the model takes {count} tensors, and the data gives {len(inputs)}")
    is_sample = is_sample or inputs[0].ndim < _least_rank(model)
    return [tuple(x.shape[0 if is_sample else 1 :]) for x in inputs], data


def _count_inputs(model: nn.Module) -> int:
    parameters = inspect.signature(model.forward).parameters.values()
    named = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return max(1, sum(p.default is p.empty for p in named))


def _least_rank(model: nn.Module) -> int:
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    # A model of one channel may well add that axis by itself.
    return 4 if isinstance(first, nn.Conv2d) and first.in_channels == 3 else 2


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray)


def _holds_arrays(data: Any) -> bool:
    return isinstance(data, tuple | list) and all(map(_is_array, data))


def _arrays_in(item: Any) -> Iterator[Any]:
    if _is_array(item):
        yield item
    elif isinstance(item, Mapping | tuple | list):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _arrays_in(part)
