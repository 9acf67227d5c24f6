"""Trains through sparse, snapped weights, while agents try other shares and codewords."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from qcompile.frontend.torch.network import Network
from qcompile.methods.base import Claims, QuantizingMethod, Training
from qcompile.methods.ebc.actor_critic import IDLE, ActorCritic
from qcompile.methods.ebc.budget import PRUNED_BY, share_out, total_at
from qcompile.methods.statistics import loss_on, on_batch_statistics, standardised, watching
from qcompile.quantizers import QuantizedLayer, WeightQuantizer
from qcompile.quantizers.base import TINY
from qcompile.quantizers.batch_norm import estimate_batch_norm
from qcompile.quantizers.mixture import MixtureWeights, moments

ASSIGN_EVERY, CORRELATE_EVERY = 8, 24  # in steps, since each costs about as much as one
RARE_SHARE, WIDE_SPREAD = 1e-3, 0.3
FIXED_FROM = 0.75  # of the run; by then sampling, exploring, deleting and splitting have ended
STRIDE, FURTHEST = 0.05, 1.0  # an action of 1, and the sum of all actions, as logarithms
REWARD_UNIT = 0.02  # the share of the loss that earns a reward of about 1
CORRELATION_MOMENTUM = 0.1
BATCH_NORM_BATCHES = 50

Batch = tuple[Tensor, Any]


class EBC(QuantizingMethod):
    """Sparse weights from a codebook for each layer, whose codewords can be learning agents."""

    quantizes_outer_layers = needs_loop = True

    codewords: Annotated[int, Field(ge=3, le=32)] = 4
    keep: Annotated[float, Field(gt=0, le=1)] = 0.2
    noise: Annotated[float, Field(ge=0)] = 0.5
    tau: Annotated[float, Field(ge=0)] = 0.01
    agents: bool | Literal["random"] = False
    every: Annotated[int, Field(ge=1)] = 8
    lr: Annotated[float, Field(gt=0)] = 1e-3
    discount: Annotated[float, Field(ge=0, lt=1)] = 0.95

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return MixtureWeights(layer.weight, self.codewords)

    def attach(self, net: Network, claims: Claims) -> None:
        super().attach(net, claims)
        # The sum of each agent's kept actions. Zero's agent scales its layer's share of the
        # weights by the exponential of this, and every other agent scales its codeword.
        self.choices = nn.Buffer(torch.zeros(len(self.claimed), self.codewords))
        self.team = ActorCritic(self.choices.numel(), self.lr, self.discount)

    def get_extra_state(self) -> dict[str, Any]:
        return self.team.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.team.restore(state)

    def before_step(self, training: Training) -> None:
        for _, mixture in self._mixtures():
            mixture.noise = self.noise * _unsettled(training)
        if training.step % ASSIGN_EVERY == 0 or training.step == training.steps - 1:
            self._assign(training)

    def loss(self, training: Training, inputs: Tensor, outputs: Any, targets: Any) -> Tensor:
        """The prior: a Gaussian about zero, as wide as the layer's kept weights."""
        terms = [
            layer.weight.flatten().dot(layer.weight.flatten()) / mixture.unit**2
            for layer, mixture in self._mixtures()
        ]
        return self.tau / (2 * training.samples) * torch.stack(terms).sum()

    def after_step(self, training: Training) -> None:
        if training.step % CORRELATE_EVERY == 0:
            self._update_correlations(training, next(training.sample(1)))
        if self.agents and training.step % self.every == 0 and _unsettled(training):
            self._try_actions(training, next(training.sample(1)))

    def after_epoch(self, training: Training) -> None:
        if _unsettled(training):
            for _, mixture in self._mixtures():
                mixture.delete_rare(RARE_SHARE)
                mixture.split_wide(WIDE_SPREAD)
            self._assign(training)

    def may_ship(self, training: Training) -> bool:
        return training.step >= min(PRUNED_BY * training.steps + ASSIGN_EVERY, training.steps)

    def finalize(self, training: Training) -> None:
        estimate_batch_norm(training.net, training.sample(BATCH_NORM_BATCHES))

    def metrics(self) -> dict[str, float]:
        counts = [int(mixture.members.count_nonzero()) for _, mixture in self._mixtures()]
        figures = {"weights_left": sum(counts) / sum(self._sizes())}
        for (path, layer), kept in zip(self.claimed.items(), counts, strict=True):
            figures[f"codewords/{path}"] = int(layer.weight_quantizer.alive.sum())
            figures[f"kept/{path}"] = kept
        return figures

    def _mixtures(self) -> list[tuple[QuantizedLayer, MixtureWeights]]:
        return [(layer, layer.weight_quantizer) for layer in self.claimed.values()]

    def _sizes(self) -> list[int]:
        return [layer.weight.numel() for layer in self.claimed.values()]

    def _assign(self, training: Training) -> None:
        factors, sizes = self.choices.exp(), self._sizes()
        total = total_at((training.step + 1) / training.steps, self.keep * sum(sizes))
        counts = share_out(total, sizes, factors[:, 0].tolist())
        for (layer, mixture), count, own in zip(self._mixtures(), counts, factors, strict=True):
            mixture.assign(layer.weight, count, own)

    def _update_correlations(self, training: Training, batch: Batch) -> None:
        with on_batch_statistics(training.net), watching(list(self.claimed.values())) as seen:
            training.net(batch[0])
        for layer, mixture in self._mixtures():
            mixture.correlation.lerp_(correlation(layer, *seen[layer]).abs_(), CORRELATION_MOMENTUM)

    def _try_actions(self, training: Training, batch: Batch) -> None:
        """Let every agent act, and undo it all unless the batch's loss falls.

        The reward is that fall alone. The total of weights is fixed, so no action can buy it.
        """
        self._assign(training)
        before, deviation = loss_on(training, batch), _unsettled(training)
        if self.agents == "random":
            actions = self.team.explore(self._groups(), deviation)
        else:
            actions = self.team.act(self._states(before), self._groups(), deviation)
        changed = [self.choices, *(x for _, mixture in self._mixtures() for x in mixture.buffers())]
        saved = [buffer.clone() for buffer in changed]
        moves = STRIDE * actions.view_as(self.choices).to(self.choices.device)
        self.choices.add_(moves).clamp_(-FURTHEST, FURTHEST)
        self._assign(training)
        fall = (before - loss_on(training, batch)) / max(abs(before), TINY)
        self.team.reward(torch.tensor(fall / REWARD_UNIT).tanh())
        if fall <= 0:
            for buffer, value in zip(changed, saved, strict=True):
                buffer.copy_(value)

    def _groups(self) -> Tensor:
        """The agents of all the zeros make one group, and the others of each layer make one."""
        alive = torch.stack([mixture.alive for _, mixture in self._mixtures()]).cpu()
        groups = torch.arange(len(alive))[:, None].where(alive, IDLE)
        groups[:, 0] = len(alive)
        return groups.flatten()

    @torch.no_grad()
    def _states(self, loss: float) -> Tensor:
        """For each agent: moments of its weights and their correlations, its choice, the loss."""
        rows = []
        for (layer, mixture), choices in zip(self._mixtures(), self.choices, strict=True):
            members = mixture.members.flatten()
            described = (
                moments(x.flatten(), members, self.codewords)[1:]
                for x in (layer.weight / mixture.unit, mixture.correlation)
            )
            rows.append(torch.stack([*(x for pair in described for x in pair), choices], 1))
        return nn.functional.pad(torch.cat(rows).cpu(), (0, 1), value=loss)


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


def _unsettled(training: Training) -> float:
    """Falls from 1 at the start to 0 when the codebooks' structure is fixed."""
    return max(0.0, 1 - training.step / (FIXED_FROM * training.steps))
