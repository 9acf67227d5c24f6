"""Weight quantization by the alternating direction method of multipliers."""

import copy
import math
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, optim

from qcompile.frontend.torch.network import Network
from qcompile.methods.base import Claims, Closure, QuantizingMethod, Training, UpdateRule
from qcompile.quantizers import QuantizedLayer, WeightQuantizer
from qcompile.quantizers.batch_norm import buffers_kept, estimate_batch_norm
from qcompile.quantizers.projected import ProjectedWeights, project

LEVELS = {
    "binary": (-1, 1),
    "ternary": (-1, 0, 1),
    "2": (-2, -1, 0, 1, 2),
    "4": (-4, -2, -1, 0, 1, 2, 4),
    "8": (-8, -4, -2, -1, 0, 1, 2, 4, 8),
}
ROUNDS = 40
Positive = Annotated[float, Field(gt=0)]


class ADMM(QuantizingMethod):
    """Trains real weights towards a quantized copy, which each round recomputes from them."""

    needs_loop = True

    levels: Literal["binary", "ternary", "2", "4", "8"] = "ternary"
    rho: Positive = 1.0
    final_rho: Positive = 30.0
    every: Annotated[int, Field(ge=0)] = 0  # steps in a round; 0 divides the run into ROUNDS
    until: Annotated[float, Field(gt=0, le=1)] = 0.8  # the share of the run that has rounds
    # The size of the extragradient's trial step, as a share of the real step. A full-size trial
    # nearly fits the batch, so the gradient measured after it would be close to zero.
    # 0 leaves out the trial, and with it half of a step's work.
    prediction: Annotated[float, Field(ge=0)] = 0.1
    batch_norm_batches: Annotated[int, Field(ge=0)] = 50

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return ProjectedWeights(layer.weight, LEVELS[self.levels])

    def attach(self, net: Network, claims: Claims) -> None:
        super().attach(net, claims)
        self.nets = [net]  # in a list, since the network is this module's parent
        self.penalty = torch.nn.Buffer(torch.tensor(self.rho, dtype=torch.float64))
        self.residuals = torch.nn.Buffer(torch.zeros(2))
        self.settling = False

    def before_step(self, training: Training) -> None:
        self.settling = training.step >= self._last_round(training)
        if self.settling:
            self._take_discrete_weights()

    def loss(
        self, training: Training, inputs: Tensor, outputs: object, targets: object
    ) -> Tensor | float:
        if self.settling:
            return 0.0
        pairs = ((layer.weight, layer.weight_quantizer) for layer in self.claimed.values())
        gaps = [(w - q.discrete + q.dual).square().sum() / q.energy for w, q in pairs]
        return float(self.penalty) / 2 * torch.stack(gaps).sum()

    def update_rule(self) -> UpdateRule:
        return self.extragradient

    def extragradient(self, optimizer: optim.Optimizer, closure: Closure) -> Tensor:
        """Take a trial step, measure the gradient there, and apply it at the starting point."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        loss = closure()
        # While settling, only the float parameters move, and they have no constraint.
        if self.settling or not self.prediction:
            optimizer.step()
            return loss
        start = [parameter.detach().clone() for parameter in parameters]
        state = {parameter: copy.deepcopy(entry) for parameter, entry in optimizer.state.items()}
        optimizer.step()
        optimizer.state.clear()
        optimizer.state.update(state)
        for parameter, origin in zip(parameters, start, strict=True):
            parameter.data.lerp_(origin, 1 - self.prediction)
        with buffers_kept(self.nets[0]):
            closure()
        for parameter, origin in zip(parameters, start, strict=True):
            parameter.data.copy_(origin)
        optimizer.step()
        return loss

    @torch.no_grad()
    def after_step(self, training: Training) -> None:
        last, every = self._last_round(training), self.every or max(1, training.steps // ROUNDS)
        if self.settling:
            self._take_discrete_weights()
        elif training.step % every == 0 or training.step == last:
            self._end_round(self.rho * (self.final_rho / self.rho) ** (training.step / last))

    def _last_round(self, training: Training) -> int:
        """Later than this step, the learning rate is too low for the weights to follow a round."""
        return math.ceil(self.until * training.steps)

    @torch.no_grad()
    def _take_discrete_weights(self) -> None:
        """So that BatchNorm and the float layers settle on the weights that ship."""
        for layer in self.claimed.values():
            layer.weight.copy_(layer.weight_quantizer.discrete)

    def _end_round(self, penalty: float) -> None:
        primal = dual = self.residuals.new_zeros(())
        for layer in self.claimed.values():
            copies = layer.weight_quantizer
            previous = copies.discrete
            copies.values, copies.scale = project(layer.weight + copies.dual, copies.levels)
            gap = layer.weight - copies.discrete
            # The dual is held divided by the penalty, so it shrinks as the penalty grows.
            copies.dual.add_(gap).mul_(float(self.penalty) / penalty)
            primal = primal + gap.square().sum()
            dual = dual + ((copies.discrete - previous) / copies.energy).square().sum()
        self.residuals.copy_(torch.stack([primal.sqrt(), self.penalty * dual.sqrt()]))
        self.penalty.fill_(penalty)

    def after_epoch(self, training: Training) -> None:
        # Training measured the statistics of the real weights; validation uses the discrete ones.
        estimate_batch_norm(training.net, training.sample(self.batch_norm_batches))

    def finalize(self, training: Training) -> None:
        if not training.steps:
            self.after_epoch(training)

    def metrics(self) -> dict[str, float]:
        primal, dual = self.residuals.tolist()
        return {"primal_residual": primal, "dual_residual": dual, "rho": float(self.penalty)}
