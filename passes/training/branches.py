"""Replaces blocks by averages of parallel copies."""

import copy
import operator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, fx, nn

from qcompile.frontend.torch.network import Network, called_module, free_path
from qcompile.passes.training.base import TrainingPass, add_call, describe_like
from qcompile.passes.training.blocks import Block, find_blocks
from qcompile.quantizers import QuantizedLayer


class Gate(nn.Module):
    """A learned mix of a branch's own last output and the last average."""

    def __init__(self) -> None:
        super().__init__()
        self.logit = nn.Parameter(torch.zeros(()))

    def forward(self, own: Tensor, average: Tensor) -> Tensor:
        share = self.logit.sigmoid()
        return own * share + average * (1 - share)


@dataclass(frozen=True)
class ReplicateBlocks(TrainingPass):
    """Turn each block that holds a listed layer into `branches` copies, and average them.

    Where two such blocks adjoin, each branch reads through a `Gate`.
    """

    paths: tuple[str, ...]
    branches: int

    def edit(self, net: Network) -> None:
        averaged: dict[fx.Node, tuple[fx.Node, list[fx.Node]]] = {}
        for block in find_blocks(net):
            if not set(block.layers) & set(self.paths):
                continue
            readers = list(block.output.users)
            source, earlier = averaged.get(block.source, (block.source, []))
            with net.graph.inserting_before(block.output.next):
                gate = f"{block.nodes[0].name}_gate"
                inputs = [add_call(net, Gate(), gate, own, source) for own in earlier]
                outputs = [
                    _copy_block(net, block, source, x, fresh=branch > 0)
                    for branch, x in enumerate(inputs or [source] * self.branches)
                ]
                total = reduce(lambda a, b: net.graph.call_function(operator.add, (a, b)), outputs)
                average = net.graph.call_function(operator.truediv, (total, self.branches))
            describe_like(average, block.output)
            for reader in readers:
                reader.replace_input_with(block.output, average)
            averaged[block.output] = average, outputs


def _copy_block(net: Network, block: Block, source: fx.Node, x: fx.Node, fresh: bool) -> fx.Node:
    """Repeat the block on `x`. With `fresh`, the repeat gets its own copies of the modules."""
    copies = {source: x}
    for node in block.nodes:
        copies[node] = net.graph.node_copy(node, lambda old: copies.get(old, old))
        if fresh and (module := called_module(node)) is not None:
            path = copies[node].target = free_path(net, str(node.target))
            net.add_submodule(path, _varied(module))
    return copies[block.output]


@torch.no_grad()
def _varied(module: nn.Module) -> nn.Module:
    """A copy with noise on its weights, since equal branches would always get equal gradients."""
    duplicate = copy.deepcopy(module)
    if isinstance(duplicate, QuantizedLayer):
        weight = duplicate.weight
        weight.add_(torch.randn_like(weight) * weight.square().mean().sqrt()).mul_(0.5**0.5)
    return duplicate
