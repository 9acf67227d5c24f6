"""Merges recordings of a model into one graph that holds for any batch size, mode and device."""

import operator
from collections.abc import Container
from difflib import SequenceMatcher
from typing import Any

import torch
from torch import fx

from qcompile.frontend.torch import helpers
from qcompile.frontend.torch.constants import Constants
from qcompile.frontend.torch.nested import leaves, map_leaves, with_leaves
from qcompile.frontend.torch.network import joined
from qcompile.frontend.torch.recording import Obstacle, Recording

_VARIES = "what it does depends on the batch size, or on values that leave PyTorch"


def merge_batches(small: Recording, large: Recording, sizes: tuple[int, int]) -> None:
    """Make `small` compute each integer that grows with the batch. Nothing else may differ."""
    small.obstacles = large.obstacles | small.obstacles
    pairs = list(zip(small.graph.nodes, large.graph.nodes, strict=False))
    twins = dict(pairs)
    for ours, theirs in pairs:
        if ours.op == theirs.op == "get_attr":
            continue
        if _signature(ours) != _signature(theirs) or not _generalize(ours, theirs, twins, sizes):
            shared = [a for a in ours.meta["callers"] if a in theirs.meta["callers"]]
            small.obstacles.setdefault(shared[-1], Obstacle(_VARIES, ours.meta["source"]))
            return


def _generalize(
    ours: fx.Node, theirs: fx.Node, twins: dict[fx.Node, fx.Node], sizes: tuple[int, int]
) -> bool:
    merged = []
    for a, b in zip(_arguments(ours), _arguments(theirs), strict=True):
        if _are_same(a, b) or (_is_computed(a) and twins.get(a) is b):
            merged.append(a)
        elif type(a) is type(b) is int and (b - a) % (sizes[1] - sizes[0]) == 0:
            slope = (b - a) // (sizes[1] - sizes[0])
            merged.append(_from_batch_size(ours, slope, a - slope * sizes[0]))
        else:
            return False
    _set_arguments(ours, merged)
    return True


def _from_batch_size(reader: fx.Node, slope: int, offset: int) -> fx.Node:
    size = _insert(reader, "call_method", "size", _batch_before(reader), 0)
    size = size if slope == 1 else _insert(reader, "call_function", operator.mul, size, slope)
    return _insert(reader, "call_function", operator.add, size, offset) if offset else size


def _batch_before(reader: fx.Node) -> fx.Node:
    """A batch that is at hand, since keeping an early one alive would hide the graph's blocks."""
    node = next((x for x in reader.all_input_nodes if x.meta.get("batch_first")), reader.prev)
    while not node.meta.get("batch_first"):
        node = node.prev
    return node


def follow_device(graph: fx.Graph, device: torch.device) -> None:
    """Where the model passed on its input's device, make the graph ask for it."""
    for node in list(graph.nodes):
        arguments = _arguments(node)
        if any(isinstance(x, torch.device) and x == device for x in arguments):
            asked = _insert(node, "call_function", getattr, _batch_before(node), "device")
            _set_arguments(node, [asked if _are_same(x, device) else x for x in arguments])


class ModeMerger:
    """Adds what a model does in training mode to the graph of its eval mode.

    Calls that both modes make are shared, and `choose` picks their arguments where those differ.
    Calls of training alone go through `call_if`. Both read the `training` flag of the innermost
    module that runs in both modes and is among `switching`, those that `train()` really switches.
    """

    def __init__(
        self,
        in_eval: Recording,
        in_training: Recording,
        switching: Container[str],
        known: Constants,
    ) -> None:
        self.graph, self.training_graph, self.constants = in_eval.graph, in_training.graph, known
        self.deciding = {
            path for path in in_eval.entered & in_training.entered if path in switching
        }
        self.counterparts: dict[fx.Node, fx.Node] = {}
        self.choices: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self.twins = _align(self.training_graph, self.graph)
        self.shared = set(self.twins.values())

    def merge(self) -> list[fx.Node]:
        """Edit the graph of eval mode. Returns the calls that training does not need."""
        eval_only = [node for node in _calls(self.graph) if node not in self.shared]
        waiting: list[fx.Node] = []
        for node in _calls(self.training_graph):
            if (twin := self.twins.get(node)) is None:
                waiting.append(node)
                continue
            for earlier in waiting:
                self.counterparts[earlier] = self._add_training_call(earlier, twin)
            waiting.clear()
            self.counterparts[node] = twin
            self._merge_arguments(node, twin)
        return eval_only

    def _add_training_call(self, node: fx.Node, before: fx.Node) -> fx.Node:
        callee: Any = node.target
        if node.op != "call_method":
            name = callee if node.op == "call_module" else self.constants.name_of(callee)
            callee = _insert(before, "get_attr", name)
        args, kwargs = map_leaves(lambda x: self._translate(x, before), (node.args, node.kwargs))
        flag = self._flag(node, before)
        call = _insert(before, "call_function", helpers.call_if, flag, callee, *args)
        call.kwargs = kwargs
        call.meta |= _location(node) | {"has_effect": node.meta.get("has_effect", False)}
        return call

    def _merge_arguments(self, node: fx.Node, twin: fx.Node) -> None:
        twin.meta["has_effect"] = twin.meta.get("has_effect") or node.meta.get("has_effect")
        if _structure(node) == _structure(twin):
            pairs = zip(_arguments(node), _arguments(twin), strict=True)
            _set_arguments(twin, [self._choose(*pair, twin) for pair in pairs])
        else:  # only outputs are matched whatever their structure
            in_training = map_leaves(lambda x: self._translate(x, twin), node.args[0])
            twin.args = (self._add_choice(in_training, twin.args[0], twin, twin),)

    def _choose(self, in_training: Any, in_eval: Any, reader: fx.Node) -> Any:
        if _are_same(in_training, in_eval):
            return in_eval
        if in_training is True and in_eval is False:
            return self._flag(reader, reader)
        ours = self._translate(in_training, reader)
        if ours is in_eval:
            return in_eval
        if not (_is_computed(ours) and _is_computed(in_eval)):
            return self._add_choice(ours, in_eval, reader, reader)
        if (ours, in_eval) not in self.choices:
            cause = next((x for x in (ours, in_eval) if x not in self.shared), reader)
            self.choices[ours, in_eval] = self._add_choice(ours, in_eval, cause, reader)
        return self.choices[ours, in_eval]

    def _add_choice(self, ours: Any, in_eval: Any, cause: fx.Node, reader: fx.Node) -> fx.Node:
        flag = self._flag(cause, reader)
        choice = _insert(reader, "call_function", helpers.choose, flag, ours, in_eval)
        choice.meta |= _location(cause)
        if isinstance(in_eval, fx.Node) and "shape" in in_eval.meta:
            choice.meta["shape"] = in_eval.meta["shape"]
        return choice

    def _translate(self, argument: Any, reader: fx.Node) -> Any:
        if _is_computed(argument):
            return self.counterparts[argument]
        is_attribute = isinstance(argument, fx.Node)
        return _insert(reader, "get_attr", argument.target) if is_attribute else argument

    def _flag(self, node: fx.Node, reader: fx.Node) -> fx.Node:
        owners = ["", *(path for path in node.meta["callers"] if path in self.deciding)]
        return _insert(reader, "get_attr", joined(owners[-1], "training"))


def _align(first: fx.Graph, second: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The calls of `first` that `second` also makes, in the same order."""
    (*ours, our_output), (*theirs, their_output) = _calls(first), _calls(second)
    a, b = ([(_signature(node), _origin(node)) for node in calls] for calls in (ours, theirs))
    blocks = (
        [(0, 0, len(a))] if a == b else SequenceMatcher(None, a, b, False).get_matching_blocks()
    )
    twins = {ours[i + n]: theirs[j + n] for i, j, length in blocks for n in range(length)}
    return twins | {our_output: their_output}


def _origin(node: fx.Node) -> str:
    """Functions match by their source line too; a module is the same wherever it is called."""
    return "" if node.op == "call_module" else node.meta["source"]


def _calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op != "get_attr"]


def _signature(node: fx.Node) -> tuple[Any, ...]:
    return node.op, node.target, node.meta["path"], _structure(node)


def _structure(node: fx.Node) -> str:
    return repr(map_leaves(lambda _: None, (node.args, node.kwargs)))


def _arguments(node: fx.Node) -> list[Any]:
    return leaves((node.args, node.kwargs))


def _set_arguments(node: fx.Node, arguments: list[Any]) -> None:
    node.args, node.kwargs = with_leaves((node.args, node.kwargs), arguments)


def _is_computed(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and argument.op != "get_attr"


def _are_same(a: Any, b: Any) -> bool:
    """True for equal literals, and for two reads of one attribute."""
    if isinstance(a, fx.Node) and isinstance(b, fx.Node):
        return a.op == b.op == "get_attr" and a.target == b.target
    return type(a) is type(b) and repr(a) == repr(b)


def _location(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in ("path", "source", "callers")}


def _insert(before: fx.Node, kind: str, target: Any, *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node(kind, target, args)
    node.meta.update(_location(before))
    return node
