"""Functions that a traced network calls, where PyTorch has none for the job."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qcompile.errors import QCompileError


def choose(training: bool, in_training: Any, in_eval: Any) -> Any:
    return in_training if training else in_eval


def call_if(training: bool, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call that the model makes in training mode only. A name stands for a tensor's method."""
    if not training:
        return None
    function = getattr(Tensor, callee) if isinstance(callee, str) else callee
    return function(*args, **kwargs)


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `torch.autograd.Function`, with its own backward."""
    return function.apply(*args, **kwargs)


def notify(hook: Callable[..., Any], *args: Any) -> None:
    """A hook that only looked at its arguments when the model was traced."""
    if hook(*args) is not None:
        raise QCompileError("a hook that returned nothing in prepare now returns a value")


def hook_gradient(x: Tensor, hook: Callable[..., Any]) -> None:
    if x.requires_grad:
        x.register_hook(hook)
