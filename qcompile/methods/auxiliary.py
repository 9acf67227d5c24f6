"""Float branches that read a network's blocks while it trains, and are then dropped."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, fx, nn
from torch.nn import functional

from qcompile.common.integers import ceil_div
from qcompile.frontend.torch.nested import leaves, with_leaves
from qcompile.frontend.torch.network import Network, called_module
from qcompile.ir.types import channels_last_shape
from qcompile.methods.base import Claims, Method, Training
from qcompile.passes import run_passes
from qcompile.passes.training.taps import (
    InsertTaps,
    Tap,
    before_activation,
    block_outputs,
    last_of_each_size,
    output_nodes,
    scale_gradient,
    trunk_and_heads,
    trunk_outputs,
    with_stem,
)

Shape = tuple[int, ...]


def _size(shape: Shape) -> tuple[int, int]:
    return channels_last_shape(shape)[:2]


def _as_image(x: Tensor) -> Tensor:
    """Reshape a batch of vectors or sequences to images, so that the same layers fit all."""
    return x.reshape(*x.shape[:2], *_size(x.shape[1:]))


def _adaptor(
    inputs: int, outputs: int, size: int = 1, stride: tuple[int, int] = (1, 1)
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def _transition(before: Shape, after: Shape) -> nn.Module:
    """A module that turns a feature map of one shape into one of another."""
    if before == after:
        return nn.Identity()
    rows, columns = map(ceil_div, _size(before), _size(after))
    strided = ceil_div(_size(before)[0], rows), ceil_div(_size(before)[1], columns)
    if strided == _size(after) != (1, 1):
        return _adaptor(before[0], after[0], stride=(rows, columns))
    return nn.Sequential(nn.AdaptiveAvgPool2d(_size(after)), _adaptor(before[0], after[0]))


class Readout(nn.Module):
    """Predicts one of the network's outputs from a feature map."""

    def __init__(self, features: Shape, output: fx.Node) -> None:
        super().__init__()
        self.shape: Shape = output.meta["shape"]
        size = 1 if _size(self.shape) == (1, 1) else 3
        self.conv = nn.Conv2d(features[0], self.shape[0], size, padding=size // 2)
        bias = getattr(called_module(output), "bias", None)
        # A detector's bias holds its class prior. Without it, this loss would swamp the task's.
        if size > 1 and bias is not None:
            nn.init.normal_(self.conv.weight, std=0.01)
            self.conv.get_parameter("bias").data.copy_(bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != _size(self.shape):
            x = functional.adaptive_avg_pool2d(x, _size(self.shape))
        return self.conv(x).reshape(len(x), *self.shape)


class Branch(nn.Module):
    """`g = relu(adaptor(block's output) + g)` along the taps, with a readout for each output."""

    def __init__(self, taps: Sequence[Tap], outputs: dict[int, fx.Node], kernel: int) -> None:
        super().__init__()
        self.taps, shapes = tuple(taps), [tap.shape for tap in taps]
        self.adaptors = nn.ModuleList(_adaptor(shape[0], shape[0], kernel) for shape in shapes)
        self.transitions = nn.ModuleList(map(_transition, shapes, shapes[1:]))
        # Each output reads the deepest aggregate that is at least its size.
        self.sources = {
            index: max(
                (n for n, shape in enumerate(shapes) if _size(shape) >= _size(node.meta["shape"])),
                default=0,
            )
            for index, node in outputs.items()
        }
        self.readouts = nn.ModuleList(
            Readout(shapes[self.sources[i]], node) for i, node in outputs.items()
        )

    def forward(self) -> dict[int, Tensor]:
        aggregates: list[Tensor] = []
        for number, (tap, adaptor) in enumerate(zip(self.taps, self.adaptors, strict=True)):
            total = adaptor(_as_image(scale_gradient(tap.take(), 0.5)))
            if aggregates:
                total = total + self.transitions[number - 1](aggregates[-1])
            aggregates.append(total.relu())
        return {
            index: readout(aggregates[source])
            for (index, source), readout in zip(self.sources.items(), self.readouts, strict=True)
        }


def insert_taps(net: Network, nodes: Sequence[fx.Node]) -> list[Tap]:
    taps: list[Tap] = []
    run_passes(net, [InsertTaps(tuple(nodes), taps)])
    return taps


def _loss_with(
    training: Training, outputs: Any, stand_ins: dict[int, Tensor], targets: Any
) -> Tensor:
    """The task's loss with some of the outputs replaced, by index, with `stand_ins`."""
    mixed = [stand_ins.get(index, leaf.detach()) for index, leaf in enumerate(leaves(outputs))]
    return training.task_loss(with_leaves(outputs, mixed), targets)


class Aux(Method):
    """Adds a float branch that sums up the blocks' outputs and is trained on the task too."""

    needs_loop = True

    taps: tuple[str, ...] = ()
    kernel: Literal["1", "3"] = "1"
    stem: bool = True

    def attach(self, net: Network, claims: Claims) -> None:
        trunk = trunk_outputs(net, self.taps)
        trunk = with_stem(net, trunk) if self.stem else trunk
        heads = dict(enumerate(map(block_outputs, trunk_and_heads(net)[1])))
        outputs = dict(enumerate(output_nodes(net)))

        def branch_of(ends: Sequence[fx.Node], predicted: dict[int, fx.Node]) -> Branch:
            taps = insert_taps(net, list(map(before_activation, ends)))
            return Branch(taps, predicted, int(self.kernel))

        self.trunk = branch_of(trunk, outputs)
        self.heads = nn.ModuleList(
            branch_of(nodes, {index: outputs[index]}) for index, nodes in heads.items() if nodes
        )
        # Branches send back half of their gradient; with this, shared weights get the mean.
        for branch in self.heads or [self.trunk]:
            assert isinstance(branch, Branch)
            branch.taps[-1].onward_gradient = 0.5

    def loss(self, training: Training, inputs: Tensor, outputs: Any, targets: Any) -> Tensor:
        of_heads = {index: output for head in self.heads for index, output in head().items()}
        predictions = filter(None, [self.trunk(), of_heads])
        return torch.stack(
            [_loss_with(training, outputs, each, targets) for each in predictions]
        ).sum()


class DeepSupervision(Method):
    """Adds a classifier to the last block of each resolution, except the final resolution."""

    name = "deep-supervision"
    needs_loop = True

    taps: tuple[str, ...] = ()
    weight: Annotated[float, Field(ge=0)] = 0.3

    def attach(self, net: Network, claims: Claims) -> None:
        nodes, outputs = trunk_outputs(net, self.taps), output_nodes(net)
        if not self.taps:
            nodes = last_of_each_size(nodes)[:-1] or [nodes[(len(nodes) - 1) // 2]]
        self.tapped = insert_taps(net, nodes)
        self.readouts = nn.ModuleList(
            nn.ModuleList(Readout(tap.shape, output) for output in outputs) for tap in self.tapped
        )

    def loss(self, training: Training, inputs: Tensor, outputs: Any, targets: Any) -> Tensor:
        losses = []
        for tap, readouts in zip(self.tapped, self.readouts, strict=True):
            features = _as_image(tap.take())
            stand_ins = {
                index: readout(features) for index, readout in enumerate(readouts.children())
            }
            losses.append(_loss_with(training, outputs, stand_ins, targets))
        return self.weight * torch.stack(losses).sum()
