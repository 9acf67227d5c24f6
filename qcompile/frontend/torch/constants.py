"""What a trace refers to, beyond the model's own parameters and buffers."""

import enum
from types import EllipsisType, FunctionType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LITERALS = (
    *(NoneType, EllipsisType, bool, int, float, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def is_literal(value: object) -> bool:
    """True if fx can write the value into the network's code."""
    return isinstance(value, _LITERALS) and not isinstance(value, enum.Enum)


class Constants:
    """Tensors, functions and other objects by name. Equal ones share a name, across recordings."""

    def __init__(self) -> None:
        self.by_name: dict[str, Any] = {}

    def name_of(self, value: Any) -> str:
        for name, known in self.by_name.items():
            if _are_equal(known, value):
                return name
        name = f"_constant{len(self.by_name)}"
        self.by_name[name] = value.detach().clone() if isinstance(value, Tensor) else value
        return name


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if isinstance(a, FunctionType) and a.__code__ is b.__code__:  # one lambda, made in each call
        ours, theirs = ([*(f.__defaults__ or ()), *_captured(f)] for f in (a, b))
        return all(x is y for x, y in zip(ours, theirs, strict=True))
    return False


def _captured(function: FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]
