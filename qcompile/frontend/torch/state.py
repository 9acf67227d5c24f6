"""The state of a model: listing it, copying it, and running the model without changing it."""

import copy
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError, describe
from qcompile.frontend.torch.nested import tensors_in

_CONTAINERS = (dict, list, set)


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy, with what `deepcopy` refuses or drops: computed tensors, and tensors' hooks."""
    memo: dict[int, Any] = {}
    copy_computed_tensors(model.modules(), memo)
    try:
        duplicate = copy.deepcopy(model, memo)
        for ours, theirs in zip(duplicate.parameters(), model.parameters(), strict=True):
            vars(ours).update(copy.deepcopy(vars(theirs), memo))
            _copy_gradient_hooks(theirs, ours)
    except Exception as error:
        raise QCompileError(f"the model cannot be copied: {describe(error)}") from error
    return duplicate


def copy_computed_tensors(modules: Iterable[nn.Module], memo: dict[int, Any]) -> None:
    """Give `deepcopy` the values of those attributes that have a history, which it cannot copy."""
    held = (tensor for module in modules for tensor in tensors_in(vars(module)))
    memo.update({id(x): x.detach().clone() for x in held if not x.is_leaf})


def _copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    if not source.requires_grad or isinstance(source, nn.UninitializedParameter):
        return
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


class _SavedTensor(NamedTuple):
    tensor: Tensor
    memory: Tensor  # what `.data` was, in case it is assigned to
    values: Tensor
    requires_grad: bool
    attributes: dict[str, Any]

    @classmethod
    def of(cls, x: Tensor) -> "_SavedTensor":
        return cls(x, x.data, x.detach().clone(), x.requires_grad, dict(vars(x)))

    def restore(self) -> None:
        if not self.tensor.is_set_to(self.memory):
            self.tensor.data = self.memory
        if not torch.equal(self.memory, self.values):
            self.memory.copy_(self.values)
        if self.tensor.requires_grad != self.requires_grad:
            self.tensor.requires_grad_(self.requires_grad)
        _refill(vars(self.tensor), self.attributes)


class _Snapshot:
    """The attributes, parameters and buffers that some modules have now."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._attributes = {module: dict(vars(module)) for module in modules}
        values = [value for held in self._attributes.values() for value in held.values()]
        # These include each module's tables of parameters, buffers, children and hooks.
        containers = [x for x in values if isinstance(x, _CONTAINERS)]
        self._containers = [(x, x.copy() if x else ()) for x in containers]
        tensors = [x for x in values if isinstance(x, Tensor)] + tensors_in(
            [*filter(None, containers)]
        )
        tensors += [inner for x in tensors for inner in tensors_in(vars(x))]
        self._tensors = {id(x): _SavedTensor.of(x) for x in tensors if x.layout == torch.strided}

    def restore(self) -> None:
        for module, attributes in self._attributes.items():
            _refill(vars(module), attributes)
        for container, contents in self._containers:
            if container or contents:
                _refill(container, contents)
        for saved in self._tensors.values():
            saved.restore()


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


@contextmanager
def preserved(modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Afterwards the modules and the random number generators are as they were before."""
    snapshot = _Snapshot(modules)
    try:
        with same_random_numbers(device):
            yield
    finally:
        snapshot.restore()


@contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """What is drawn in here, from PyTorch, NumPy or Python, will be drawn again afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    has_generator = device.type in ("cuda", "mps", "xpu")
    devices, kind = ([device], device.type) if has_generator else ([], "cpu")
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Its attributes and buffers, and what is set on its parameters, such as `weight.original`."""
    on_parameters = {
        f"{name}.{key}": value
        for name, parameter in module.named_parameters(recurse=False)
        for key, value in vars(parameter).items()
    }
    return vars(module) | module._buffers | on_parameters


def state_names(model: nn.Module) -> dict[int, str]:
    """The path of each parameter, buffer and tensor attribute, by the tensor's `id`."""
    names: dict[int, str] = {}
    for path, module in model.named_modules():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                names.setdefault(id(value), f"{path}.{name}".lstrip("."))
    return names


def python_random_state() -> object:
    """Something that changes whenever Python or NumPy draws a random number."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1][0], numpy[2]
