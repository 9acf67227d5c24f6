"""Records one run of a model, in one mode and at one batch size, as an fx graph."""

import operator
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.frontend.torch import helpers
from qcompile.frontend.torch.constants import Constants, is_literal
from qcompile.frontend.torch.nested import leaves, map_leaves, tensors_in
from qcompile.frontend.torch.network import (
    LAYER_FUNCTIONS,
    SOURCE_MODEL,
    freezes_itself,
    has_hooks,
    is_standard,
)
from qcompile.frontend.torch.recording import Obstacle, Recording
from qcompile.frontend.torch.state import attributes_of, python_random_state, state_names
from qcompile.frontend.torch.watcher import VALUE_DEPENDENT, VALUE_READS, Call, Watcher
from qcompile.frontend.torch.writes import Writes

_SIZE_READS = {"shape", "size", "len", "numel", "nelement"}


@dataclass
class _Tracked:
    """What the recorder knows of a tensor."""

    node: fx.Node
    from_input: bool = False
    is_fixed: bool = False  # the same in every call, such as `torch.arange(3)`
    is_detached: bool = False  # made under `no_grad`
    writes_seen: int = 0


class Recorder(Watcher):
    """Modules whose paths are in `whole` become single calls; the rest are traced through."""

    def __init__(self, model: nn.Module, whole: Container[str], constants: Constants) -> None:
        super().__init__(model.named_modules())
        self.model, self.whole, self.constants = model, whole, constants
        self.recording, self.writes = Recording(), Writes()
        self.graph = self.recording.graph
        self.tracked = WeakIdKeyDictionary()
        self.state_names = state_names(model)
        self.inner_layers: dict[str, None] = {}
        self.random_state = python_random_state()

    def record(self, inputs: Sequence[Tensor]) -> Recording:
        before = {module: attributes_of(module) for module in self.paths}
        self.batch = len(inputs[0])
        for number, x in enumerate(inputs):
            name = "x" if len(inputs) == 1 else f"x{number}"
            self._track(x, _Tracked(self._add_node("placeholder", name), from_input=True))
        outputs = self.watch(self.model, inputs)
        self._record_assignments(before)
        if not all(isinstance(x, Tensor) or is_literal(x) for x in leaves(outputs)):
            self._report("it returns an object that is not a tensor, a tuple, a list or a dict")
        self._add_node("output", "output", (self._arguments(outputs),))
        self.writes.make_out_of_place()
        return self.recording

    def wrap(self, module: nn.Module, stack: ExitStack) -> None:
        if self.paths[module] in self.whole:
            self.override(module, "_call_impl", partial(self.handle, self._on_module), stack)
        else:
            self._wrap_hooks(module, stack)
        super().wrap(module, stack)

    def enter(self, call: Call) -> Any:
        self._check_python_random_numbers(self.path)
        self.recording.entered.add(self.paths[call.target])
        result = super().enter(call)
        self._check_python_random_numbers(self.paths[call.target])
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused and getattr(func, "__name__", "") in LAYER_FUNCTIONS:
            self.inner_layers[self.path] = None
        return super().__torch_function__(func, types, args, kwargs)

    def on_call(self, call: Call) -> Any:
        if call.name == "register_hook":
            self._record("call_function", helpers.hook_gradient, call).meta["has_effect"] = True
            return call.run()
        operands = [self._look_up(x) for x in call.tensors]
        might_be_fixed = all(operand.is_fixed for operand in operands)
        generator = torch.get_rng_state() if might_be_fixed else None
        result, written = call.run_and_list_writes()
        if not written and not tensors_in(result):
            self.recording.may_depend_on_batch |= call.name in _SIZE_READS
            if call.name in VALUE_READS and not might_be_fixed:
                self._report(VALUE_DEPENDENT, self.source())
            return result
        if operands and operands[0].node.meta.get("batch_first") and _cuts_the_batch(call):
            self._report("it cuts the batch into pieces", self.source())

        kind = "call_method" if isinstance(call.target, str) else "call_function"
        # `view` fails on channels-last memory, which training uses.
        target = {"view": "reshape", "view_as": "reshape_as"}.get(call.name, call.target)
        node = self._record(kind, target, call)
        is_fixed = generator is not None and torch.equal(generator, torch.get_rng_state())
        tracked = _Tracked(node, any(operand.from_input for operand in operands), is_fixed)
        if written:
            self._note_writes(call, tracked, written, result)
            return result
        if node.kwargs.get("inplace"):  # dropout in eval mode
            node.update_kwarg("inplace", False)
        tracked.is_detached = not torch.is_grad_enabled()
        return self._track_result(call, result, tracked)

    def on_autograd_function(self, call: Call) -> Any:
        if call.target is CheckpointFunction:  # it only saves memory
            function, _, *args = call.args
            return function(*args)
        return self.handle(partial(self._on_python, helpers.apply, call.target), call)

    def _on_module(self, call: Call) -> Any:
        if call.target is self.model:
            return self._on_python(operator.call, call.target, call)
        return self._on_python(None, call.target, call)

    def _wrap_hooks(self, module: nn.Module, stack: ExitStack) -> None:
        """Hooks stay Python calls. PyTorch's own, which only compute weights, are traced."""
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if not type(hook).__module__.startswith("torch.nn.utils"):
                    stack.callback(_put_back, hooks, key, hook)
                    hooks[key] = partial(self._on_hook, hook)

    def _on_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        return self.handle(
            partial(self._on_python, operator.call, hook), Call(hook, args, {}, hook)
        )

    def _on_python(self, caller: Any, callee: Any, call: Call) -> Any:
        """Record code that the network will run as it is: `caller(callee, ...)`, or a module."""
        from_input = any(self._look_up(x).from_input for x in call.tensors)
        if caller is None:
            node = self._record("call_module", self.paths[callee], call)
        else:
            node = self._record("call_function", caller, call, self._argument(callee))
        self.inner_layers = {}
        result, written = call.run_and_list_writes()
        self.random_state = python_random_state()
        if result is None and caller is operator.call:
            node.target = helpers.notify
        # A module that freezes itself answers for the layers inside it.
        node.meta["layers"] = () if freezes_itself(callee) else tuple(self.inner_layers)
        node.meta["nonnegative"] = not is_standard(callee) and _is_nonnegative(result)
        node.meta["has_effect"] = (
            bool(written) or caller is operator.call or (caller is None and has_hooks(callee))
        )
        for x in written:
            self._count_write(x)
        return self._track_result(call, result, _Tracked(node, from_input))

    def _note_writes(
        self, call: Call, tracked: _Tracked, written: list[Tensor], result: Any
    ) -> None:
        tracked.node.meta["has_effect"] = True
        for x in written:
            self._count_write(x)
            self.tracked[x].from_input |= tracked.from_input
            self.tracked[x].is_fixed &= tracked.is_fixed
        if not any(result is x for x in written):
            self._track_result(call, result, tracked)
        elif torch.is_grad_enabled():  # otherwise later readers keep their way to the gradient
            self._track(result, tracked)
            if result is call.tensors[0] and "out" not in call.kwargs:
                self.writes.candidates.append((tracked.node, self.writes.memory_of(result)))

    def _count_write(self, x: Tensor) -> None:
        memory = self.writes.memory_of(x)
        memory.writes += 1
        memory.must_be_written |= id(x) in self.state_names
        self.tracked[x].writes_seen = memory.writes

    def _track_result(self, call: Call, result: Any, tracked: _Tracked) -> Any:
        if isinstance(result, Tensor):
            # Dropout in eval mode returns its argument, but its readers are not the argument's.
            if result in self.tracked:
                result = result.view_as(result)
            self._track(result, tracked)
        elif isinstance(result, tuple | list | dict):
            for key, part in result.items() if isinstance(result, dict) else enumerate(result):
                if tensors_in(part) and not any(part is x for x in call.tensors):
                    node = self._add_node("call_function", operator.getitem, (tracked.node, key))
                    self._track_result(call, part, _Tracked(**{**vars(tracked), "node": node}))
        return result

    def _track(self, tensor: Tensor, tracked: _Tracked) -> None:
        tracked.writes_seen = self.writes.memory_of(tensor).writes
        self.tracked[tensor] = tracked
        if tracked.from_input:
            batch_first = tensor.shape[:1] == (self.batch,)
            tracked.node.meta.update(shape=tuple(tensor.shape[1:]), batch_first=batch_first)

    def _look_up(self, tensor: Tensor) -> _Tracked:
        memory = self.writes.memory_of(tensor)
        if tensor not in self.tracked:
            name = self.state_names.get(id(tensor))
            memory.must_be_written |= name is not None
            if name is None:
                self.recording.may_depend_on_batch = True
                if tensor.requires_grad:
                    self._report("it uses a tensor that was not seen being made", self.source())
            node = self._add_node("get_attr", name or self.constants.name_of(tensor))
            self._track(tensor, _Tracked(node, is_fixed=name is None))
        tracked: _Tracked = self.tracked[tensor]
        if tracked.writes_seen != memory.writes:  # it was changed through a view
            memory.must_be_written, tracked.is_fixed = True, False
        return tracked

    def _record(self, kind: str, target: Any, call: Call, *first: Any) -> fx.Node:
        args, kwargs = self._arguments((call.args, call.kwargs))
        return self._add_node(kind, target, (*first, *args), kwargs)

    def _arguments(self, structure: Any) -> Any:
        return map_leaves(self._argument, structure)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            tracked = self._look_up(value)
            if torch.is_grad_enabled() or tracked.is_detached:
                return tracked.node
            return self._detached(tracked.node)
        if isinstance(value, np.generic):
            value = value.item()
        if is_literal(value):
            return value
        if isinstance(value, nn.Module) and value in self.paths:
            return self._add_node("get_attr", self.paths[value] or SOURCE_MODEL)
        return self._add_node("get_attr", self.constants.name_of(value))

    def _detached(self, node: fx.Node) -> fx.Node:
        detached = self._add_node("call_method", "detach", (node,))
        detached.meta |= {
            key: node.meta[key] for key in ("shape", "batch_first") if key in node.meta
        }
        return detached

    def _add_node(self, kind: str, target: Any, args: Any = (), kwargs: Any = None) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta.update(path=self.path, source=self.source(), callers=tuple(self.callers))
        return node

    def _record_assignments(self, before: dict[nn.Module, dict[str, Any]]) -> None:
        """Repeat `self.name = tensor`. A graph can keep no other Python state."""
        for module, path in self.paths.items():
            old, self.callers = before[module], [path]
            for name, value in attributes_of(module).items():
                if value is old.get(name) or (name == "weight" and name in vars(module)):
                    continue  # pruning's hook assigns the weights afresh in each call
                self.recording.assigners.add(path)
                if "." in name:
                    self._report(f"it keeps state in {name}")
                elif isinstance(value, Tensor) and value in self.tracked:
                    arguments = self._arguments((module, name, value))
                    self._add_node("call_function", setattr, arguments).meta["has_effect"] = True
                elif isinstance(old.get(name), int | float) and value != old[name]:
                    self._report(f"it changes its attribute {name!r} as it runs")
        self.callers = [""]

    def _check_python_random_numbers(self, path: str) -> None:
        if not self.paused and (state := python_random_state()) != self.random_state:
            self.random_state = state
            obstacle = Obstacle("it draws random numbers from Python or NumPy")
            self.recording.obstacles.setdefault(path, obstacle)

    def _report(self, reason: str, source: str = "") -> None:
        self.recording.obstacles.setdefault(self.path, Obstacle(reason, source))


def _is_nonnegative(result: Any) -> bool:
    """False for a result so small that it might be so by chance."""
    return isinstance(result, Tensor) and result.numel() >= 16 and bool((result >= 0).all())


def _put_back(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook


def _cuts_the_batch(call: Call) -> bool:
    """How many pieces there are would depend on the batch size, which a small one cannot show."""
    if call.name == "getitem":
        index = (
            call.args[1][0] if isinstance(call.args[1], tuple) and call.args[1] else call.args[1]
        )
        return isinstance(index, slice) and index.stop is not None
    return call.name == "split" and call.kwargs.get("dim", (*call.args[2:], 0)[0]) == 0
