"""A torch.fx tracer that runs the example beside the trace.

Knowing every value lets it settle branches on shapes, and see which ops write in place.
"""

import inspect
import linecache
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves

from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import WEIGHTED

_KEPT_WHOLE = (*WEIGHTED, nn.BatchNorm1d, nn.BatchNorm2d, nn.PReLU)
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_SHAPE_QUERIES = {"size", "numel", "nelement"}
_FIXED_QUERIES = {"dim", "ndim", "ndimension", "dtype", "is_floating_point", "is_contiguous"}
_AUGMENTED = {
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
}
_VALUE_DEPENDENT = "control flow or Python values that depend on a tensor's values cannot be traced"
FOLLOWS_MODE = "<self.training>"
"""The argument that a node receives where the model passed `self.training`."""


class ModeFlag:
    """Stands for `self.training`, so that passing it on can be told from passing False."""

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        if not isinstance(caller.f_locals.get("self"), _BatchNorm):
            message = "this branch on self.training takes its eval side in training too"
            warnings.warn(message, stacklevel=2)
        return False


class Traced(fx.Proxy):
    """A proxy that knows its value for the example."""

    tracer: "Tracer"
    value: Any
    version: int
    from_input: bool

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _FIXED_QUERIES or (name in {"shape", "size"} and not self.from_input):
            return attribute
        if name == "shape":
            return _Shape((self.apply("size", 0), *attribute[1:]))
        if name == "size":
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        if callable(attribute):
            return lambda *args, **kwargs: self.apply(name, *args, **kwargs)
        return self.apply(getattr, name)

    def apply(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        kind = "call_method" if isinstance(target, str) else "call_function"
        return self.tracer.create_proxy(kind, target, (self, *args), kwargs)

    def settled(self) -> Any:
        if isinstance(self.value, Tensor):
            raise QCompileError(_VALUE_DEPENDENT)
        return self.value

    def __bool__(self) -> bool:
        return bool(self.settled())

    def __float__(self) -> float:
        return float(self.settled())

    def __int__(self) -> int:
        return int(self.settled())

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return (self.apply(operator.getitem, index) for index in range(len(self.value)))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise QCompileError("assigning to part of a tensor is not supported; use torch.cat")

    def __iadd__(self, other: Any) -> Any:
        return self.apply(operator.iadd, other)

    def __isub__(self, other: Any) -> Any:
        return self.apply(operator.isub, other)

    def __imul__(self, other: Any) -> Any:
        return self.apply(operator.imul, other)

    def __itruediv__(self, other: Any) -> Any:
        return self.apply(operator.itruediv, other)


class _Shape(tuple[Any, ...]):
    """A shape whose batch size stays symbolic while the rest is settled."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        plain = isinstance(index, slice) and all(isinstance(size, int) for size in item)
        return torch.Size(item) if plain else item


class Tracer(fx.Tracer):
    """Keeps layers with state as modules and traces through the rest, down to functions."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.examples = examples
        self.executing = False
        self.paths = [""]
        self.rewritten: dict[int, Traced] = {}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        hooked = m._forward_hooks or m._forward_pre_hooks or hasattr(m, "parametrizations")
        plain = isinstance(m, _KEPT_WHOLE) and type(m).forward in {k.forward for k in _KEPT_WHOLE}
        return (plain and not hooked) or isinstance(m, _DropoutNd)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        count = len(self.examples)
        names = ["x"] if count == 1 else [f"x{number}" for number in range(count)]
        inputs = [
            self._record("placeholder", name, (), {}, example.clone(), from_input=True)
            for name, example in zip(names, self.examples, strict=True)
        ]
        return root_fn, [self.root, *inputs]

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if self.executing:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.executing or not any(m is module for module in self.root.modules()):
            return forward(*args, **kwargs)
        self.paths.append(self.path_of_module(m))
        result = super().call_module(m, forward, args, kwargs)
        self.paths.pop()  # not on an error, whose message names the innermost module
        return result

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Traced) and isinstance(a.value, Tensor) and a.value._version != a.version:
            a = self.rewritten.get(id(a.value), a)
            if a.value._version != a.version:
                raise QCompileError("this tensor was changed in place through a view of it")
        if isinstance(a, ModeFlag):
            return FOLLOWS_MODE
        return super().create_arg(tuple(a) if isinstance(a, _Shape) else a)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        if target == "view":
            target = "reshape"  # view fails on channels-last memory, which training uses
        operands = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Traced | Tensor)]
        tensors = [value for value in map(_value, operands) if isinstance(value, Tensor)]
        versions = [tensor._version for tensor in tensors]
        node_args, node_kwargs = self.create_arg(args), self.create_arg(kwargs)
        value = self._execute(kind, target, *map_aggregate((args, kwargs), _value))

        if [tensor._version for tensor in tensors] != versions:
            if value is not _value(args[0]) or not vars(args[0]).get("from_input"):
                raise QCompileError("writing into a parameter or an out= tensor is not supported")
            target, node_kwargs = self._out_of_place(kind, target, node_kwargs)
        elif target in _AUGMENTED:
            target = _AUGMENTED[target]
        reads_values = tensors and not any(isinstance(x, Tensor) for x in tree_leaves(value))
        if reads_values and target is not getattr and target not in _SHAPE_QUERIES:
            raise QCompileError(_VALUE_DEPENDENT)

        from_input = any(isinstance(x, Traced) and x.from_input for x in operands)
        result = self._record(kind, target, node_args, node_kwargs, value, from_input)
        if any(value is t and t._version != v for t, v in zip(tensors, versions, strict=True)):
            self.rewritten[id(value)] = result
        return result

    def _execute(self, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
        self.executing = True
        try:
            if kind == "get_attr":
                return operator.attrgetter(target)(self.root)
            if kind == "call_module":
                return self.root.get_submodule(target)(*args, **kwargs)
            if kind == "call_method":
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)
        finally:
            self.executing = False

    def _out_of_place(self, kind: str, target: Any, kwargs: Any) -> tuple[Any, Any]:
        if kwargs.get("inplace"):
            return target, {**kwargs, "inplace": False}
        if target in _AUGMENTED:
            return _AUGMENTED[target], kwargs
        name = (target if kind == "call_method" else target.__name__).removesuffix("_")
        for namespace in [Tensor] if kind == "call_method" else [torch, nn.functional]:
            if hasattr(namespace, name):
                return name if kind == "call_method" else getattr(namespace, name), kwargs
        raise QCompileError(f"the in-place op {name}_ is not supported")

    def _record(
        self, kind: str, target: Any, args: Any, kwargs: Any, value: Any, from_input: bool
    ) -> Traced:
        node = self.create_node(kind, target, args, kwargs)
        node.meta.update(path=self.paths[-1], source=user_line(_frames()))
        if from_input and isinstance(value, Tensor):
            node.meta["shape"] = tuple(value.shape[1:])
        proxy = Traced(node, self)
        proxy.value, proxy.from_input = value, from_input
        proxy.version = value._version if isinstance(value, Tensor) else 0
        return proxy


def user_line(frames: Iterator[tuple[Any, int]]) -> str:
    """The innermost line of the user's own code among `frames`, which run from inner to outer."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if frame.f_code is Tracer.trace.__code__:
            break
        if not file.startswith(_LIBRARIES):
            return f"{file}:{number}: {linecache.getline(file, number).strip()}"
    return ""


def _frames() -> Iterator[tuple[Any, int]]:
    frame = inspect.currentframe()
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back


def _leaves(structure: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(structure, found.append)
    return found


def _value(argument: Any) -> Any:
    if isinstance(argument, ModeFlag):
        return False
    return argument.value if isinstance(argument, Traced) else argument
