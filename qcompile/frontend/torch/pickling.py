"""An fx graph as plain data, so that a network can be saved and copied with its nodes' `meta`."""

from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.nn import functional

from qcompile.frontend.torch.nested import map_leaves


@dataclass(frozen=True)
class _NodeName:
    name: str


@dataclass(frozen=True)
class _FunctionalName:
    """Some of `torch.nn.functional`, such as `max_pool2d`, are closures that `pickle` refuses."""

    name: str


def pack(state: dict[str, Any], graph: fx.Graph) -> Any:
    """A network's attributes and its graph."""
    nodes = [
        (n.name, n.op, _pack(n.target), map_leaves(_pack, (n.args, n.kwargs)), n.meta)
        for n in graph.nodes
    ]
    return {name: _pack(value) for name, value in state.items()}, nodes


def unpack(packed: Any) -> tuple[dict[str, Any], fx.Graph]:
    state, nodes = packed
    graph, made = fx.Graph(), dict[str, fx.Node]()

    def restore(value: Any) -> Any:
        if isinstance(value, _FunctionalName):
            return getattr(functional, value.name)
        return made[value.name] if isinstance(value, _NodeName) else value

    for name, kind, target, arguments, meta in nodes:
        args, kwargs = map_leaves(restore, arguments)
        made[name] = graph.create_node(kind, restore(target), args, kwargs, name)
        made[name].meta = meta
    return {name: restore(value) for name, value in state.items()}, graph


def _pack(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return _NodeName(value.name)
    name = getattr(value, "__name__", "") if callable(value) else ""
    return _FunctionalName(name) if name and getattr(functional, name, None) is value else value
