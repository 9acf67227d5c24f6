"""The traced model, and questions that passes ask of its nodes."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import fx, nn

from qcompile.errors import QCompileError

WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Linear)


class Network(fx.GraphModule):
    """What `prepare` returns. Its modules keep their paths, and `methods` holds its methods."""

    methods: nn.ModuleList
    has_loop = False  # whether something calls the methods' hooks

    def __deepcopy__(self, memo: dict[int, Any]) -> "Network":
        # fx copies only the children that the graph calls.
        duplicate: Any = super().__deepcopy__(memo)
        for name, child in self.named_children():
            duplicate.add_module(name, copy.deepcopy(child, memo))
        duplicate.training = self.training
        return duplicate


def input_shapes(net: nn.Module) -> list[tuple[int, ...]]:
    """The shape of one sample of each of a prepared network's inputs."""
    if not isinstance(net, Network):
        raise QCompileError(
            f"expected the network that qcompile.prepare returned, not {type(net).__name__}"
        )
    return net.meta["input_shapes"]


def device_of(module: nn.Module) -> torch.device:
    return next(chain(module.parameters(), module.buffers()), torch.zeros(0)).device


def called_module(node: fx.Node) -> nn.Module | None:
    net = node.graph.owning_module
    return net.get_submodule(str(node.target)) if net and node.op == "call_module" else None


def op_name(node: fx.Node) -> str:
    """One name for a function and its method: `relu` for `torch.relu`, `F.relu` and `x.relu`."""
    if node.op == "call_method":
        return str(node.target)
    if node.op == "call_function":
        return str(getattr(node.target, "__name__", node.target)).lstrip("_")
    module = called_module(node)
    return node.op if module is None else type(module).__name__


def sample_shape(node: fx.Node) -> tuple[int, ...] | None:
    """The shape of one sample, for a traced tensor that depends on the input."""
    return node.meta.get("shape")


def module_path(node: fx.Node) -> str:
    return str(node.target if node.op == "call_module" else node.meta.get("path", ""))


def lineage(path: str) -> list[str]:
    """`a.b` and the paths that hold it, outermost first."""
    parts = path.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def free_path(net: nn.Module, wanted: str) -> str:
    """`wanted`, numbered if a module or parameter already has that path."""
    parent, _, name = wanted.rpartition(".")
    owner = dict(net.named_modules(remove_duplicate=False)).get(parent)
    candidates = (f"{name}_{n}" if n else name for n in range(len(dir(owner)) + 2))
    name = next(candidate for candidate in candidates if not hasattr(owner, candidate))
    return f"{parent}.{name}" if parent else name


def located(message: object, path: str, source: str) -> QCompileError:
    """An error that says where in the user's model it arose."""
    where = f"module {path!r}" if path else "the model's forward"
    return QCompileError(f"{message}\n  in {where}" + (f", {source}" if source else ""))
