"""Proximal mean-field, its variants and its baselines. They can quantize every weight and bias."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from qcompile.common.integers import ceil_div
from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import Network
from qcompile.methods.base import Claims, QuantizingMethod, Training
from qcompile.passes import Pass
from qcompile.passes.training import InsertQuantizers
from qcompile.quantizers import QuantizedLayer, WeightQuantizer, sign
from qcompile.quantizers.binary import SignWeights
from qcompile.quantizers.scores import Projection, ScoredParameter

BIAS_SPREAD = 0.1
DEFAULT_RISES = 200


class _EveryParameter(QuantizingMethod):
    quantizes_outer_layers = True

    def quantizer(self, parameter: Tensor) -> WeightQuantizer:
        raise NotImplementedError

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return self.quantizer(layer.weight)

    def bias_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer | None:
        return None if layer.bias is None else self.quantizer(layer.bias)

    def passes(self, claims: Claims) -> Sequence[Pass[Network]]:
        return *super().passes(claims), InsertQuantizers(
            claims["weight"], "bias", self.bias_quantizer
        )

    def quantized(self) -> Iterator[tuple[Tensor, Any]]:
        """Each parameter with its quantizer."""
        for layer in self.claimed.values():
            yield layer.weight, layer.weight_quantizer
            if layer.bias_quantizer:
                yield layer.bias, layer.bias_quantizer


class _Scored(_EveryParameter):
    levels: Annotated[tuple[float, ...], Field(min_length=2, max_length=256)] = (-1.0, 1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.levels)) != len(self.levels):
            raise QCompileError(f"method {self.name}: the levels {self.levels} are not distinct")

    def projection(self) -> Projection:
        raise NotImplementedError

    def quantizer(self, parameter: Tensor) -> WeightQuantizer:
        parameter.requires_grad_(False)  # the scores train in its place
        spread = BIAS_SPREAD
        if parameter.dim() > 1:
            fans = parameter[0].numel() + parameter[:, 0].numel()
            spread = (6 / fans) ** 0.5  # Xavier's bound
        return ScoredParameter(parameter, self.levels, self.projection(), spread)

    @torch.no_grad()
    def finalize(self, training: Training) -> None:
        """Copy the chosen levels into the parameters, so that another run can start from them."""
        for parameter, quantizer in self.quantized():
            values, scale, _ = quantizer.eval()(parameter)
            parameter.copy_(values * scale)


class _Annealed(_Scored):
    """Beta grows by `rho` every `every` steps, up to `beta_max`.

    By default it grows 200 times in a run, so that a run of any length ends with hard values.
    """

    needs_loop = True

    rho: Annotated[float, Field(ge=1)] = 1.2
    every: Annotated[int, Field(ge=0)] = 0
    beta_max: Annotated[float, Field(ge=1)] = 1e4

    def before_step(self, training: Training) -> None:
        rises = training.step // (self.every or training.steps / DEFAULT_RISES)
        growth = torch.tensor(self.rho, dtype=torch.float64) ** rises
        for _, quantizer in self.quantized():
            quantizer.beta = min(float(growth), self.beta_max)

    def metrics(self) -> dict[str, float]:
        return {"beta": next(self.quantized())[1].beta}


class PMF(_Annealed):
    """Proximal mean-field: a softmax over each parameter's levels, sharpened as training goes."""

    gradient: Literal["surrogate", "exact"] = "surrogate"

    def projection(self) -> Projection:
        return "softmax" if self.gradient == "surrogate" else "exact-softmax"


class PGD(_Annealed):
    """Projected gradient descent: mean-field with sparsemax."""

    rho: Annotated[float, Field(ge=1)] = 1.03  # slower: a settled score has no gradient

    def projection(self) -> Projection:
        return "sparsemax"


class PICM(_Scored):
    """Proximal iterated conditional modes: mean-field with hardmax."""

    def projection(self) -> Projection:
        return "hardmax"


class BC(_EveryParameter):
    """BinaryConnect: the sign of every parameter, straight through."""

    def quantizer(self, parameter: Tensor) -> WeightQuantizer:
        return SignWeights()


class ProxQuant(BC):
    """Real parameters, pulled to +-1 after each step, then fixed there for the last steps.

    Unless `everything` is set, biases and the last layer stay in float.
    """

    needs_loop = True

    rate: Annotated[float, Field(ge=0)] = 1e-4
    fixed_share: Annotated[float, Field(ge=0, le=1)] = 1 / 3
    everything: bool = False

    def spares_last_layer(self) -> bool:
        return not self.everything

    def bias_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer | None:
        return super().bias_quantizer(layer) if self.everything else None

    def before_step(self, training: Training) -> None:
        for _, quantizer in self.quantized():
            quantizer.suspended = not self._fixed(training.step, training)
        if self._fixed(training.step, training):
            self.signs = [sign(parameter) for parameter, _ in self.quantized()]

    @torch.no_grad()
    def after_step(self, training: Training) -> None:
        parameters = [parameter for parameter, _ in self.quantized()]
        if self._fixed(training.step - 1, training):
            for parameter, signs in zip(parameters, self.signs, strict=True):
                parameter.copy_(signs)
            return
        epoch = ceil_div(training.step, training.steps_per_epoch)
        pull = training.optimizer.param_groups[0]["lr"] * self.rate * epoch
        for parameter in parameters:
            parameter += (sign(parameter) - parameter).clamp_(-pull, pull)

    def _fixed(self, step: int, training: Training) -> bool:
        return step >= round((1 - self.fixed_share) * training.steps)
