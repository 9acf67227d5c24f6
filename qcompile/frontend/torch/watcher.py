"""Runs a model on real tensors, and sees each call that it makes to PyTorch.

Tracing, freezing and the check of a frozen graph are all watchers. Since the model's own Python
runs, whatever it does with hooks, overrides, types and shapes has its usual effect.
"""

import contextlib
import inspect
import linecache
import operator
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qcompile.frontend.torch.composites import COMPOSITES
from qcompile.frontend.torch.nested import tensors_in

VALUE_READS = {
    *("bool", "int", "float", "index", "complex", "item", "tolist", "numpy", "array", "dlpack"),
    *("equal", "allclose", "is_nonzero", "contains"),
}
"""The calls that turn a tensor's values into Python's, if they return no tensor."""
VALUE_DEPENDENT = "control flow or Python values that depend on a tensor's values cannot be traced"

_LIBRARIES = (
    contextlib.__file__,
    str(Path(torch.__file__).parent),
    str(Path(__file__).parent),
    "<eval_with_key>",
)


@dataclass
class Call:
    """A function, a tensor's method (by name) or a module, with its arguments."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Callable[..., Any]  # what carries it out

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):  # a property, such as `x.data`
            descriptor = function.__self__
            attribute = getattr(descriptor, "fget", descriptor).__name__
            target: Any = getattr if name == "__get__" else setattr
            return cls(target, (args[0], attribute, *args[1:]), {}, target)
        if name in ("__getitem__", "__setitem__"):
            return cls(getattr(operator, name), tuple(args), {}, function)
        is_method = getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase."))
        return cls(name if is_method else function, tuple(args), kwargs, function)

    @cached_property
    def name(self) -> str:
        """`relu_` for `torch.relu_` and `x.relu_`, `rsub` for `1 - x`, and `data` for `x.data`."""
        if self.target is getattr or self.target is setattr:
            return self.args[1] if self.target is getattr else f"set_{self.args[1]}"
        return plain_name(self.target)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_and_list_writes(self) -> tuple[Any, list[Tensor]]:
        """The result, and the arguments that the call changed in place."""
        versions = list(map(_version, self.tensors))
        result = self.run()
        written = [x for x, old in zip(self.tensors, versions, strict=True) if _version(x) != old]
        return result, self.tensors[:1] if self.name == "set_data" else written


def plain_name(target: Any) -> str:
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return name.strip("_") if name.endswith("__") else name.lstrip("_")


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Watcher(TorchFunctionMode):
    """Override `on_call`, and `wrap` to take some modules as single calls."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        super().__init__()
        self.paths = {module: path for path, module in modules}
        self.callers = [""]  # the paths of the running modules, outermost first
        self.paused = False
        self.failed_in: str | None = None  # the innermost module that raised

    def on_call(self, call: Call) -> Any:
        """Run the call and return its result. The calls that it makes in turn are not seen."""
        raise NotImplementedError

    def on_autograd_function(self, call: Call) -> Any:
        """By default its `forward` is watched like any other code."""
        return call.run()

    def wrap(self, module: nn.Module, stack: ExitStack) -> None:
        """Intercept the module's calls until `stack` closes."""
        self.override(module, "_call_impl", self.enter, stack)

    def enter(self, call: Call) -> Any:
        """Run a module, hooks included, with its path on `callers`."""
        self.callers.append(self.paths[call.target])
        try:
            return call.run()
        except Exception:
            self.failed_in = self.path if self.failed_in is None else self.failed_in
            raise
        finally:
            self.callers.pop()

    @property
    def path(self) -> str:
        return self.callers[-1]

    def source(self) -> str:
        """The line of the user's code that is running."""
        return user_line(traceback.walk_stack(inspect.currentframe()))

    def watch(self, model: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        with ExitStack() as stack:
            for module in self.paths:
                self.wrap(module, stack)
            stack.enter_context(self._autograd_functions_seen())
            with self:
                return model(*inputs)

    def handle(self, handler: Callable[[Call], Any], call: Call) -> Any:
        """Give the call to `handler`, unless it is part of one that is being handled."""
        if self.paused:
            return call.run()
        self.paused = True
        try:
            return handler(call)
        finally:
            self.paused = False

    @staticmethod
    def override(
        module: nn.Module, method: str, handler: Callable[[Call], Any], stack: ExitStack
    ) -> None:
        """Send the calls of one module's method to `handler`, until `stack` closes."""
        attributes, original = vars(module), getattr(module, method)
        if method in attributes:
            stack.callback(attributes.__setitem__, method, original)
        else:
            stack.callback(attributes.pop, method)
        attributes[method] = lambda *args, **kwargs: handler(Call(module, args, kwargs, original))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return func(*args, **(kwargs or {}))
        if func in COMPOSITES:
            with self:
                if (result := COMPOSITES[func](*args, **(kwargs or {}))) is not None:
                    return result
        return self.handle(self.on_call, Call.of(func, args, kwargs or {}))

    @contextmanager
    def _autograd_functions_seen(self) -> Iterator[None]:
        # Models often bind `Function.apply` on import, so the method that it calls is replaced.
        base, thread = torch.autograd.Function.__mro__[1], threading.get_ident()

        def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = Call(kind, args, kwargs, super(base, kind).apply)  # type: ignore[arg-type]
            ours = threading.get_ident() == thread and not self.paused
            return self.on_autograd_function(call) if ours else call.run()

        with patch.object(base, "apply", classmethod(apply), create=True):
            yield


def user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line of the user's own code among `frames`, which run from inner to outer."""
    found = ""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if frame.f_code is Watcher.watch.__code__:
            return found
        if not (found or file.startswith(_LIBRARIES)):
            found = f"{file}:{number}: {linecache.getline(file, number).strip()}"
    return ""  # no model is running


def line_of(error: BaseException) -> str:
    """The line of the user's code that raised `error` while it was watched."""
    return user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
