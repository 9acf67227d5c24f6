"""Methods with one-bit weights."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from qcompile.frontend.torch.network import Network
from qcompile.methods.base import Claims, QuantizingMethod, Training
from qcompile.passes import Pass
from qcompile.passes.training import InsertShiftedPReLU, ReplicateBlocks
from qcompile.quantizers import ActivationQuantizer, QuantizedLayer, WeightQuantizer
from qcompile.quantizers.binary import SignActivations, SignWeights
from qcompile.quantizers.uniform import HalfWaveActivations


class BNN(QuantizingMethod):
    """Signs of weights and activations."""

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return SignWeights()

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return SignActivations()


class BWN(QuantizingMethod):
    """Signs of weights, scaled by filter; real activations."""

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return SignWeights("filter")


class XNOR(BWN):
    """Scaled signs of weights, and signs of activations."""

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return SignActivations()


class HWGQ(BWN):
    """Scaled signs of weights, and two-bit half-wave Gaussian activations."""

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return HalfWaveActivations()


class BiReal(QuantizingMethod):
    """XNOR with a triangular activation gradient and detached scales."""

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return SignWeights("filter", detach_scale=True)

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return SignActivations("triangle")


class ReActNet(BiReal):
    """Bi-Real with learned sign thresholds and shifted PReLUs. Weights are real in stage one."""

    first_stage: Annotated[float, Field(ge=0, lt=1)] = 0.3

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return SignActivations("triangle", layer.in_channels)

    def passes(self, claims: Claims) -> Sequence[Pass[Network]]:
        return InsertShiftedPReLU(claims["weight"]), *super().passes(claims)

    def stage_starts(self, steps: int) -> Sequence[int]:
        return (int(self.first_stage * steps),)

    def before_step(self, training: Training) -> None:
        (second_stage,) = self.stage_starts(training.steps)
        for layer in self.claimed.values():
            layer.weight_quantizer.suspended = training.step < second_stage


class GroupNet(BiReal):
    """Replaces each block with the average of several gated binary copies."""

    branches: Annotated[int, Field(ge=2, le=16)] = 5

    def passes(self, claims: Claims) -> Sequence[Pass[Network]]:
        return *super().passes(claims), ReplicateBlocks(claims["weight"], self.branches)
