"""Late in a run, alternates training the weights with mining each binary layer's graph."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.frontend.torch.freezer import eval_mode
from qcompile.frontend.torch.network import Network
from qcompile.methods.base import Claims, Method, Site, Training
from qcompile.methods.cibcnn.graphs import random_graph
from qcompile.methods.cibcnn.judge import Graphs, Judge
from qcompile.methods.cibcnn.miner import LayerView, Miner, Rules
from qcompile.methods.statistics import loss_on, on_batch_statistics, standardised, watching
from qcompile.passes import Pass
from qcompile.passes.training import InsertAccumulators
from qcompile.quantizers import QuantizedLayer
from qcompile.quantizers.base import by_channel
from qcompile.quantizers.batch_norm import batch_norms
from qcompile.quantizers.interactions import Interactions

PAIRED_VALUES = 2**20  # rows are subsampled so that comparing channels takes this many values
FINAL_LR = 1e-3


class CIBCNN(Method):
    """Channel-wise interactions between a binary layer's sums, on graphs mined by REINFORCE."""

    default_base = "xnor"
    needs_loop = True

    layers: tuple[str, ...] = ()
    graph: Literal["mined", "random"] = "mined"
    density: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    unit: Annotated[float, Field(ge=0, le=1)] = 0.01
    step: Annotated[float, Field(gt=0, le=4)] = 0.3
    influence: Annotated[int, Field(ge=1, le=8)] = 2
    range: Literal["calibrated", "fan-in"] = "calibrated"
    margin: Annotated[float, Field(ge=0)] = 0.003
    agreement: Annotated[float, Field(ge=0)] = 300
    every: Annotated[int, Field(ge=1)] = 100
    episodes: Annotated[int, Field(ge=1)] = 10
    batches: Annotated[int, Field(ge=1)] = 24
    start: Annotated[float, Field(ge=0, le=1)] = 0.6
    until: Annotated[float, Field(ge=0, le=1)] = 0.85
    lr: Annotated[float, Field(gt=0)] = 0.02

    def sites(self) -> tuple[Site, ...]:
        return ("accumulator",)

    def globs(self) -> tuple[str, ...]:
        return self.layers

    def passes(self, claims: Claims) -> Sequence[Pass[Network]]:
        return (InsertAccumulators(claims["accumulator"], self._interactions),)

    def attach(self, net: Network, claims: Claims) -> None:
        self.miner = Miner(
            Rules(self.density, self.influence, self.margin, self.agreement), self.lr
        )
        super().attach(net, claims)
        self.claimed: dict[str, Any] = {
            path: layer
            for path, layer in net.named_modules()
            if isinstance(layer, QuantizedLayer)
            and layer.accumulator
            and layer.path in claims["accumulator"]
        }
        if not self.claimed:
            raise QCompileError(f"method {self.name} needs layers with 1-bit weights and inputs")
        self.figures: dict[str, float] = {}

    @torch.no_grad()
    def _interactions(self, layer: QuantizedLayer) -> Interactions | None:
        if not (layer.weight_quantizer and layer.input_quantizer):
            return None
        with eval_mode(layer):
            weights = layer.weight_quantizer(layer.weight)
            inputs = layer.input_quantizer.quantize(layer.weight.new_zeros(1, layer.in_channels))
        if any(torch.as_tensor(side.levels).shape[-1] != 2 for side in (weights, inputs)):
            return None
        made = Interactions(len(layer.weight), layer.weight[0].numel(), self.unit)
        if self.graph == "random":
            made.edges = random_graph(
                len(made.edges), self.density, self.influence, self.miner.random
            )
        return made.to(layer.weight.device)

    def get_extra_state(self) -> dict[str, Any]:
        return self.miner.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.miner.restore(state)

    def after_step(self, training: Training) -> None:
        first = max(1, round(self.start * training.steps))
        is_open = first <= training.step <= max(first, self.until * training.steps)
        if not (self.density and is_open and (training.step - first) % self.every == 0):
            return
        if self.range == "calibrated":
            self._calibrate(training)
        if self.graph == "mined":
            self._mine(training)

    def after_epoch(self, training: Training) -> None:
        _, measured = self._measure(training, next(training.sample(1)))
        for (path, layer), (real, sums, nudged) in zip(self.claimed.items(), measured, strict=True):
            interactions, count = layer.accumulator, int(layer.accumulator.edges.count_nonzero())
            firing = sum(
                float(
                    (interactions.steps(sums, bins) != 0).float().mean(0)
                    @ signs.abs().sum(1).float()
                )
                for bins, signs in interactions.signs().items()
            )
            self.figures |= {
                f"density/{path}": count / max(1, sums.shape[1] * (sums.shape[1] - 1)),
                f"firing/{path}": firing / max(1, count),
                f"agreement/{path}": float(_agreement(real, nudged).mean()),
                f"plain_agreement/{path}": float(_agreement(real, sums).mean()),
            }

    def metrics(self) -> dict[str, float]:
        return self.figures

    def finalize(self, training: Training) -> None:
        """Train only BatchNorm for one more epoch, to adapt it to the final graphs."""
        norms = nn.ModuleList(batch_norms(training.net))
        parameters = [p for p in norms.parameters() if p.requires_grad]
        batches = training.steps_per_epoch if training.steps and norms else 0
        optimizer = torch.optim.Adam([{"params": parameters}])
        with eval_mode(training.net):
            norms.train()
            for step, (inputs, targets) in enumerate(training.sample(batches)):
                loss = training.task_loss(training.net(inputs), targets)
                if parameters:
                    optimizer.param_groups[0]["lr"] = FINAL_LR * (1 - step / batches)
                    optimizer.zero_grad()
                    loss.backward(inputs=parameters)
                    optimizer.step()

    def _calibrate(self, training: Training) -> None:
        """Only once, since kept edges were judged with these bins and steps."""
        if all(layer.accumulator.is_calibrated for layer in self.claimed.values()):
            return
        _, measured = self._measure(training, next(training.sample(1)))
        for layer, (_, sums, _) in zip(self.claimed.values(), measured, strict=True):
            if not layer.accumulator.is_calibrated:
                layer.accumulator.calibrate(sums, self.step)

    def _mine(self, training: Training) -> None:
        drawn = list(training.sample(self.batches + self.episodes))
        held = drawn[-self.batches :]

        def loss(edges: Graphs, number: int) -> float:
            self._set_graphs(edges)
            return loss_on(training, held[number])

        edges = [layer.accumulator.edges.cpu().clone() for layer in self.claimed.values()]
        judge = Judge(loss, len(held), edges)
        for batch in drawn[: self.episodes]:
            edges = self.miner.episode(edges, partial(self._try, training, batch), judge.accepts)
        self._set_graphs(edges)

    def _set_graphs(self, edges: Graphs) -> None:
        for layer, graph in zip(self.claimed.values(), edges, strict=True):
            layer.accumulator.edges.copy_(graph)

    def _try(
        self, training: Training, batch: tuple[Tensor, Any], edges: Graphs
    ) -> tuple[float, list[LayerView]]:
        self._set_graphs(edges)
        loss, measured = self._measure(training, batch)
        return loss, [_view(*tensors) for tensors in measured]

    def _measure(
        self, training: Training, batch: tuple[Tensor, Any]
    ) -> tuple[float, list[list[Tensor]]]:
        """The loss, and each layer's real convolution and its sums before and after the nudges."""
        layers = list(self.claimed.values())
        watched = [*layers, *(layer.accumulator for layer in layers)]
        with on_batch_statistics(training.net), watching(watched) as seen:
            loss = training.task_loss(training.net(batch[0]), batch[1])
            reals = [layer.geometry.apply(seen[layer][0], layer.weight) for layer in layers]
        return float(loss), [
            [by_channel(x) for x in (real, *seen[layer.accumulator])]
            for layer, real in zip(layers, reals, strict=True)
        ]


def _agreement(real: Tensor, sums: Tensor) -> Tensor:
    return ((real >= 0) == (sums >= 0)).sum(0) / len(real)


def _view(real: Tensor, sums: Tensor, nudged: Tensor) -> LayerView:
    rows, channels = sums.shape
    sizes = sums[:: max(1, rows * channels**2 // PAIRED_VALUES) | 1].abs()
    advantage = (sizes[:, :, None] - sizes[:, None]).sign_().mean(0)
    # A nudge matters only where a student's sum is near enough to zero to change its sign.
    sizes = torch.stack([sums, nudged]).abs_()
    doubtful = sizes.lt_(sizes.mean(1, keepdim=True) / 4)
    evidence = standardised(sums).T @ doubtful.mul_(real.sign()) / rows
    return LayerView(advantage.cpu(), evidence.cpu(), _agreement(real, nudged).cpu())
