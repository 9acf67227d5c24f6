"""PyTorch's functions that a watcher looks inside, as if the model had written them out."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qcompile.errors import QCompileError
from qcompile.frontend.decompositions.einsum import as_product


def _without_dispatch(function: Any) -> Any:
    """A copy of one of PyTorch's Python functions, which does not first hand itself to a mode."""
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _einsum(equation: Any, *operands: Any) -> Tensor | None:
    tensors = operands[0] if isinstance(operands[0], tuple | list) else operands
    try:
        product = as_product(equation, [x.shape for x in tensors])
    except QCompileError:  # it is refused later, unless all its operands are constants
        return None
    a, b = (tensors[n].permute(axes).reshape(shape) for n, axes, shape in product[:2])
    return (a @ b).reshape(product.shape).permute(product.axes)


COMPOSITES = {
    functional.multi_head_attention_forward: _without_dispatch(
        functional.multi_head_attention_forward
    ),
    torch.einsum: _einsum,
}
"""What runs in the place of each. It gives None for a call that it cannot write out."""
