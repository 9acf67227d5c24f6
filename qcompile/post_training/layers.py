"""The float layers of a graph, and the quantized ones that replace them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qcompile import ir
from qcompile.ir import Codebook, Graph, Node, ops
from qcompile.ir.window import NO_PADDING
from qcompile.passes import run_passes
from qcompile.passes.lowering import (
    FUSIONS,
    FoldBatchNorm,
    FoldScales,
    HoistElementwise,
    MergeAffines,
)
from qcompile.post_training.execution import as_tensor, convolve


@dataclass(frozen=True)
class Layer:
    """A convolution with float weights. Its bias is a later node."""

    node: Node
    position: int  # in the graph's nodes
    shortcut: Node | None  # an earlier value that is added to its result

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def conv(self) -> ops.Conv:
        assert isinstance(self.node.op, ops.Conv)
        return self.node.op

    @property
    def weight(self) -> Tensor:
        """[groups, filters in a group, taps, inputs in a group]"""
        conv = self.conv
        return as_tensor(conv.values).view(conv.groups, -1, conv.window.taps, conv.weight.shape[3])

    @property
    def is_padded(self) -> bool:
        return self.conv.window.padding != NO_PADDING

    @property
    def is_depthwise(self) -> bool:
        return self.conv.groups > 1 and self.conv.weight.shape[3] == 1

    @property
    def importance(self) -> Tensor:
        """For each input channel, the output's squared error for a unit error in it."""
        return self.weight.square().sum((1, 2)).flatten()

    def __call__(self, x: Tensor) -> Tensor:
        return convolve(x, as_tensor(self.conv.values), self.conv.window, self.conv.groups)

    def by_input(self, values: Tensor) -> Tensor:
        """One value for each input channel, shaped to broadcast against `weight`."""
        return values.view(self.conv.groups, 1, 1, -1)


@dataclass(frozen=True)
class Grid:
    """Activations become the integers `round(x * gain + offset)`, clipped to [lo, hi]."""

    gain: Tensor  # one for each channel, as is the offset
    offset: Tensor
    lo: int
    hi: int

    def unrounded(self, x: Tensor) -> Tensor:
        return torch.mul(x, self.gain).add_(self.offset)

    def __call__(self, x: Tensor) -> Tensor:
        return self.unrounded(x).clamp_(self.lo, self.hi).round_()

    def restored(self, x: Tensor) -> Tensor:
        """The real values that the integers stand for."""
        return self(x).sub_(self.offset).div_(self.gain)

    def nodes(self, x: Node) -> Node:
        scaled = _affine(self.gain, self.offset)(x)
        return ops.Decode()(ops.Round(self.lo, self.hi)(scaled))


@dataclass(frozen=True)
class FittedLayer:
    """`conv(grid(x), integers) * scale + shift`, which stands in for a float layer."""

    layer: Layer
    grid: Grid | None
    levels: range
    steps: Tensor  # the weights in units of `scale`, which round to the integers
    scale: Tensor
    shift: Tensor

    @cached_property
    def integers(self) -> Tensor:
        return self.steps.clamp(self.levels[0], self.levels[-1]).round_()

    def __call__(self, x: Tensor) -> Tensor:
        conv = self.layer.conv
        sums = convolve(self.grid(x) if self.grid else x, self.integers, conv.window, conv.groups)
        return sums.mul_(self.scale).add_(self.shift)

    def nodes(self, x: Node) -> Node:
        indices = (self.integers - self.levels[0]).to(torch.uint8).numpy()
        weight = Codebook(indices, np.array([self.levels], np.int32))
        conv = replace(self.layer.conv, weight=weight)
        sums = conv(self.grid.nodes(x) if self.grid else x, name=self.layer.name)
        return _affine(self.scale, self.shift)(sums)


def folded(graph: Graph) -> Graph:
    """The same function, with BatchNorm's scales inside the weights and every layer named."""
    graph = run_passes(graph, [kind() for kind in FUSIONS])
    graph = run_passes(graph, [FoldBatchNorm(), HoistElementwise(), MergeAffines(), FoldScales()])
    numbers = iter(range(len(graph.nodes)))

    def name(node: Node, shared: ir.Shared) -> Node | None:
        is_nameless = isinstance(node.op, ops.Conv) and not node.name
        return replace(node, name=f"layer{next(numbers)}") if is_nameless else None

    return ir.rewrite(graph, name)


def float_layers(graph: Graph) -> list[Layer]:
    users, positions = graph.users(), {node: n for n, node in enumerate(graph.nodes)}

    def shortcut(conv: Node) -> Node | None:
        result = conv
        while len(users[result]) == 1 and result not in graph.outputs:
            (user,) = users[result]
            if isinstance(user.op, ops.Add):
                (other,) = (source for source in user.inputs if source is not result)
                is_ready = positions[other] < positions[conv] and other.type == conv.type
                return other if is_ready else None
            if not (isinstance(user.op, ops.Affine) and (user.op.scale == 1).all()):
                break
            result = user
        return None

    return [
        Layer(node, position, shortcut(node))
        for node, position in positions.items()
        if isinstance(node.op, ops.Conv) and not isinstance(node.op.weight, Codebook)
    ]


def with_layers(graph: Graph, fitted: Mapping[Node, FittedLayer]) -> Graph:
    """The graph with its float layers replaced by the fitted ones."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = [new[source] for source in node.inputs]
        new[node] = fitted[node].nodes(*inputs) if node in fitted else node.on(*inputs)
    inputs, outputs = ([new[node] for node in nodes] for nodes in (graph.inputs, graph.outputs))
    result = replace(Graph.of(inputs, outputs, graph.output_shapes), metadata=graph.metadata)
    return run_passes(result, [MergeAffines()])


def _affine(scale: Tensor, shift: Tensor) -> ops.Affine:
    """A value that all channels share is stored once, which lets lowering move it freely."""
    return ops.Affine(*((x[:1] if (x == x[0]).all() else x).numpy() for x in (scale, shift)))
