"""Pulls each layer's weights towards a codebook, whose codewords agents move, prune and split."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from qcompile.frontend.torch.nested import leaves
from qcompile.frontend.torch.network import Network
from qcompile.methods.base import Claims, QuantizingMethod, Training
from qcompile.methods.ebc.actor_critic import ACTION, ActorCritic
from qcompile.methods.statistics import (
    on_batch_statistics,
    standardised,
    watching,
)
from qcompile.quantizers import QuantizedLayer, WeightQuantizer
from qcompile.quantizers.batch_norm import estimate_batch_norm
from qcompile.quantizers.mixture import FIRST_SPREAD, MixtureWeights

RARE_SHARE, WIDE_SPREAD, LAST_SPREAD = 1e-3, 0.3, 0.01
PRUNED_BY, GATHER_FROM, FIXED_FROM, GATHERED_BY = 0.5, 0.45, 0.75, 0.9  # shares of the run
CORRELATION_MOMENTUM = 0.1
BATCH_NORM_BATCHES = 50

Share = Annotated[float, Field(gt=0, le=1)]


class EBC(QuantizingMethod):
    """Sparse weights from a codebook for each layer, whose codewords are actor-critic agents."""

    quantizes_outer_layers = needs_loop = True

    codewords: Annotated[int, Field(ge=3, le=32)] = 4
    keep: Share = 0.2
    tau: Annotated[float, Field(gt=0)] = 0.01
    agents: bool = True
    every: Annotated[int, Field(ge=1)] = 1
    lr: Annotated[float, Field(gt=0)] = 1e-3
    discount: Annotated[float, Field(ge=0, lt=1)] = 0.95

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return MixtureWeights(layer.weight, self.codewords)

    def attach(self, net: Network, claims: Claims) -> None:
        super().attach(net, claims)
        slots = len(self.claimed) * self.codewords
        self.team = ActorCritic(slots, self.lr, self.discount)
        self.surprise = nn.Buffer(torch.zeros(slots))  # measured before the last actions
        self.accuracy = nn.Buffer(torch.zeros(()))
        self.wanted_spreads = nn.Buffer(torch.zeros(len(self.claimed), self.codewords))
        self.kept = share_out(self.keep, [layer.weight.numel() for layer in self.claimed.values()])

    def get_extra_state(self) -> dict[str, Any]:
        return self.team.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.team.restore(state)

    def loss(self, training: Training, inputs: Tensor, outputs: Any, targets: Any) -> Tensor:
        terms = [mixture.surprise(layer.weight) for layer, mixture in self._mixtures()]
        return self.tau / training.samples * torch.stack(terms).sum()

    def after_step(self, training: Training) -> None:
        if training.step % self.every:
            return
        progress, batches = training.step / training.steps, list(training.sample(2))
        (loss, accuracy), (other_loss, _) = (
            self._observe(training, b) for b in (batches[0], batches[-1])
        )
        actions = torch.zeros(len(self.surprise), ACTION)
        with torch.no_grad():
            moments, surprise = self._describe()
        if self.agents:
            alive = torch.cat([mixture.alive for _, mixture in self._mixtures()]).cpu()
            importances = torch.cat([mixture.importances for _, mixture in self._mixtures()])
            rewards = (
                (importances * (self.surprise - surprise)).clamp(-1, 1) + accuracy - self.accuracy
            )
            states, other_states = (
                nn.functional.pad(moments.cpu(), (0, 1), value=x) for x in (loss, other_loss)
            )
            self.team.learn(rewards.cpu(), states, other_states, alive)
            actions = self.team.act(states, alive)
        self.accuracy.fill_(accuracy)
        self.surprise.copy_(surprise)
        self._take(actions.to(moments.device), moments, progress)

    def after_epoch(self, training: Training) -> None:
        progress = training.step / training.steps
        if progress < FIXED_FROM:
            for (layer, mixture), spreads, kept in zip(
                self._mixtures(), self.wanted_spreads, self.kept, strict=True
            ):
                mixture.delete_rare(RARE_SHARE)
                mixture.split_wide(spreads, WIDE_SPREAD)
                mixture.assign(layer.weight.detach(), _kept_at(progress, kept))
                mixture.tether()

    def finalize(self, training: Training) -> None:
        estimate_batch_norm(training.net, training.sample(BATCH_NORM_BATCHES))

    def metrics(self) -> dict[str, float]:
        counts = [mixture.counts() for _, mixture in self._mixtures()]
        left = sum(int(c[1:].sum()) for c in counts) / sum(int(c.sum()) for c in counts)
        return {"weights_left": left} | {
            f"codewords/{path}": int(layer.weight_quantizer.alive.sum())
            for path, layer in self.claimed.items()
        }

    def _mixtures(self) -> list[tuple[QuantizedLayer, MixtureWeights]]:
        return [(layer, layer.weight_quantizer) for layer in self.claimed.values()]

    def _observe(self, training: Training, batch: tuple[Tensor, Any]) -> tuple[float, float]:
        """Update the correlations, and return the snapped network's loss and accuracy."""
        inputs, targets = batch
        with on_batch_statistics(training.net), watching(list(self.claimed.values())) as seen:
            outputs = training.net(inputs)
            loss = training.task_loss(outputs, targets)
        for layer, mixture in self._mixtures():
            mixture.correlation.lerp_(correlation(layer, *seen[layer]).abs_(), CORRELATION_MOMENTUM)
        if targets.dim() > 1:  # not classification, so there is no accuracy
            return float(loss), float((-loss).exp())
        return float(loss), float(
            (leaves(outputs)[0].flatten(1).argmax(1) == targets).float().mean()
        )

    def _describe(self) -> tuple[Tensor, Tensor]:
        """For each slot, the moments of its weights and correlations, and its mean surprise."""
        rows, surprises = [], []
        for layer, mixture in self._mixtures():
            mixture.rescale(layer.weight)
            mean, deviation = mixture.moments(layer.weight / mixture.unit)
            mean = torch.where(mixture.counts() > 0, mean, mixture.centres)
            rows.append(torch.stack([mean, deviation, *mixture.moments(mixture.correlation)], 1))
            error = deviation**2 + (mean - mixture.centres) ** 2
            surprises.append(error / (2 * mixture.spreads**2) + mixture.spreads.log())
        return torch.cat(rows), torch.cat(surprises)

    @torch.no_grad()
    def _take(self, actions: Tensor, moments: Tensor, progress: float) -> None:
        caps = actions.new_full(
            (self.codewords,), _annealed(progress, GATHER_FROM, GATHERED_BY, 1.0)
        )
        caps[0] = _annealed(progress, 0, FIXED_FROM, FIRST_SPREAD)
        for index, (layer, mixture) in enumerate(self._mixtures()):
            own = slice(index * self.codewords, (index + 1) * self.codewords)
            (move, widen, stress), (mean, deviation) = actions[own].T, moments[own, :2].T
            self.wanted_spreads[index] = deviation * (widen / 2).exp()
            mixture.spreads.copy_(self.wanted_spreads[index].clamp(caps / 2, caps))
            mixture.centres[1:] = (mean + 0.1 * mixture.spreads * move)[1:]
            mixture.importances.copy_(4**stress)
            if progress < FIXED_FROM:
                mixture.assign(layer.weight, _kept_at(progress, self.kept[index]))
            mixture.tether()


def correlation(layer: QuantizedLayer, x: Tensor, y: Tensor) -> Tensor:
    """For each weight, the correlation between its input and its output.

    It equals the gradient of the weights when `x` and the output's gradient `y` are standardised.
    """
    probe = layer.weight.detach().requires_grad_()
    with torch.enable_grad():
        (total,) = torch.autograd.grad(
            layer.geometry.apply(standardised(x), probe), probe, standardised(y)
        )
    return total.div_(y[:, 0].numel())


def share_out(keep: float, sizes: Sequence[int]) -> list[float]:
    """Each layer's share of weights to keep. The number kept grows as the root of its size."""
    budget, roots, shares = keep * sum(sizes), sum(size**0.5 for size in sizes), {}
    for index, size in sorted(enumerate(sizes), key=lambda entry: entry[1]):
        count = min(size, budget * size**0.5 / roots)
        shares[index], budget, roots = count / size, budget - count, roots - size**0.5
    return [shares[index] for index in range(len(sizes))]


def _kept_at(progress: float, finally_kept: float) -> float:
    return finally_kept ** (1 - (1 - min(1, progress / PRUNED_BY)) ** 2)


def _annealed(progress: float, start: float, end: float, first: float) -> float:
    return first * (LAST_SPREAD / first) ** min(1, max(0, (progress - start) / (end - start)))
