"""Follows the tensors that depend on a network's input while the network runs in eval mode."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.frontend.torch.nested import leaves, map_leaves, tensors_in
from qcompile.frontend.torch.network import Network, freezes_itself, located
from qcompile.frontend.torch.value import Value
from qcompile.frontend.torch.watcher import VALUE_DEPENDENT, VALUE_READS, Call, Watcher
from qcompile.frontend.torch.writes import Memory, Writes

_TAKE_ONLY_A_SHAPE = {
    *("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"),
    *("new", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"),
}
_UNINITIALISED = {"empty", "empty_like", "new_empty"}
_TAKE_A_SECOND_SHAPE = {"expand_as", "view_as", "reshape_as", "type_as", "to"}

Problems = tuple[str, ...]
"""Located messages, without repeats."""


@dataclass(frozen=True)
class Flow:
    """A tensor that depends on the input: its `Value`, and what was refused on the way to it."""

    value: Any  # a `Value`, a `Mixed`, or None if even its shape has no place in the IR
    problems: Problems = ()
    writes_seen: int = 0


class Dataflow(Watcher):
    """Hands each call on such tensors to `on_data`. Every other tensor is a constant."""

    def __init__(self, net: Network) -> None:
        super().__init__([("", net.source_model), *list(net.named_modules())[1:]])
        self.net = net
        self.node: fx.Node | None = None  # the one that is running
        self.flows, self.writes = WeakIdKeyDictionary(), Writes()
        self.last_writes: dict[Memory, tuple[object, Flow]] = {}  # where in it, and what
        self.problems: dict[str, None] = {}  # those that count even if no output depends on them

    def on_data(self, call: Call, args: Any, kwargs: Any, results: list[Tensor]) -> list[Flow]:
        """What `results` are. In `args` and `kwargs` a `Flow` stands for each tensor of data."""
        raise NotImplementedError

    def run(self, inputs: Sequence[Tensor], values: Sequence[Value]) -> list[Any]:
        """The network's outputs, hooks included."""
        self.batch = len(inputs[0])
        for x, value in zip(inputs, values, strict=True):
            self._follow(x, Flow(value))
        with ExitStack() as stack:
            interpreter = _Interpreter(self.net, self)
            self.override(self.net, "forward", lambda call: interpreter.run(*call.args), stack)
            return [x for x in leaves(self.watch(self.net, inputs)) if x is not None]

    def wrap(self, module: nn.Module, stack: ExitStack) -> None:
        if freezes_itself(module):
            self.override(module, "forward", partial(self.handle, self.on_call), stack)
        super().wrap(module, stack)

    @property
    def path(self) -> str:
        return super().path or (self.node.meta.get("path", "") if self.node else "")

    def source(self) -> str:
        return super().source() or self.source_of_node()

    def source_of_node(self) -> str:
        return self.node.meta.get("source", "") if self.node else ""

    def problem(self, message: object) -> str:
        return str(located(message, self.path, self.source()))

    def on_call(self, call: Call) -> Any:
        if call.name == "set_data":
            return self._assign_data(call)
        flows = {id(x): flow for x in call.tensors if (flow := self.flow_of(x))}
        if not flows or _takes_only_a_shape(call, id(call.tensors[0]) in flows):
            result = call.run()
            return result.zero_() if call.name in _UNINITIALISED else result

        def describe(x: Any) -> Any:
            if not isinstance(x, Tensor) or id(x) in flows:
                return flows.get(id(x), x)
            is_overwritten = x is call.tensors[0] and call.name.endswith(("_", "setitem"))
            return x.clone() if is_overwritten else x

        args, kwargs = map_leaves(describe, (call.args, call.kwargs))
        result, written = call.run_and_list_writes()
        results = written if call.name == "setitem" else tensors_in(result)
        if not results:
            if call.name in VALUE_READS:
                self.problems[self.problem(VALUE_DEPENDENT)] = None
            return result
        made = self.on_data(call, args, kwargs, results)
        for x, flow in zip(results, made, strict=True):
            if any(x is changed for changed in written):
                memory = self.writes.memory_of(x)
                memory.writes += 1
                self.last_writes[memory] = _place_of(x), flow
            self._follow(x, flow)
        return result

    def flow_of(self, x: Tensor) -> Flow | None:
        """None for a constant."""
        memory, flow = self.writes.memory_of(x), self.flows.get(x)
        if memory not in self.last_writes or (flow and flow.writes_seen == memory.writes):
            return flow
        place, written = self.last_writes[memory]
        if place == _place_of(x):  # such as `x` after a write to `x.data` or `x.flatten(1)`
            if written.value is None:
                return written
            if isinstance(written.value, Value) and x.shape[:1] == (self.batch,):
                return replace(written, value=written.value.reshaped(tuple(x.shape[1:])))
        message = "reading a tensor that was changed in place through a view is not supported"
        return Flow(None, (self.problem(message),))

    def _assign_data(self, call: Call) -> None:
        target, _, data = call.args
        flow = self.flow_of(data)
        call.run()
        self._follow(target, flow) if flow else self.flows.pop(target, None)

    def _follow(self, x: Tensor, flow: Flow) -> None:
        self.flows[x] = replace(flow, writes_seen=self.writes.memory_of(x).writes)


def _place_of(x: Tensor) -> object:
    """Equal for two views of one storage that hold the same elements in the same order."""
    return x.storage_offset(), x.numel() if x.is_contiguous() else (x.shape, x.stride())


def _takes_only_a_shape(call: Call, first_is_data: bool) -> bool:
    if isinstance(call.target, nn.Module):
        return False
    is_constant = call.name in _TAKE_A_SECOND_SHAPE and not first_is_data
    return is_constant or (call.name in _TAKE_ONLY_A_SHAPE and len(call.tensors) == 1)


class _Interpreter(fx.Interpreter):
    """Tells the watcher which node is running, since the node knows its module and line."""

    def __init__(self, net: Network, watcher: Dataflow) -> None:
        super().__init__(net)
        self.extra_traceback, self.watcher = False, watcher

    def run_node(self, n: fx.Node) -> Any:
        self.watcher.node = n
        result = super().run_node(n)
        self.watcher.node = None
        return result
