"""Decides which of a model's in-place ops may become out-of-place ones.

Passes can only move and bypass ops that change nothing. So a write becomes a plain op, unless the
model depends on its being in place: it changes a parameter or a buffer, or is seen through a view.
"""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.nn import functional

from qcompile.frontend.torch.watcher import plain_name


@dataclass(eq=False)
class Memory:
    """The storage that a tensor shares with its views."""

    writes: int = 0
    must_be_written: bool = False


@dataclass
class Writes:
    """The memory that a model has used, and the writes that might be made out of place."""

    memories: WeakKeyDictionary[Any, Memory] = field(default_factory=WeakKeyDictionary)
    candidates: list[tuple[fx.Node, Memory]] = field(default_factory=list)

    def memory_of(self, tensor: Tensor) -> Memory:
        if tensor.layout != torch.strided:
            return Memory()
        return self.memories.setdefault(tensor.untyped_storage(), Memory())

    def make_out_of_place(self) -> None:
        for node, memory in self.candidates:
            if not memory.must_be_written and (target := _out_of_place(node)) is not None:
                node.target, node.meta["has_effect"] = target, False
                if node.kwargs.get("inplace"):
                    node.update_kwarg("inplace", False)


def _out_of_place(node: fx.Node) -> Any:
    if node.kwargs.get("inplace"):
        return node.target
    name = plain_name(node.target)
    if not name.endswith("_"):
        return None
    name = name.removesuffix("_")
    if node.op == "call_method":
        return name if hasattr(Tensor, name) else None
    return getattr(torch, name, None) or getattr(functional, name, None)
