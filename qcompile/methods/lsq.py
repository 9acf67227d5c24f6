"""Learned step size quantization (Esser and others, 2020)."""

from functools import cached_property
from pathlib import Path

from qcompile.common.plans import REAL, Plan, Widths, read_plan
from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import Network
from qcompile.methods.base import Claims
from qcompile.methods.multibit import ChosenWidths
from qcompile.quantizers import ActivationQuantizer, QuantizedLayer, WeightQuantizer
from qcompile.quantizers.learned_step import LearnedStepActivations, LearnedStepWeights


class LSQ(ChosenWidths):
    """Uniform levels with learned steps, which start nearest to the trained network."""

    weight_widths = input_widths = range(2, 9)
    w: int = 4
    a: int = 4
    plan: str | None = None
    """A run of `qcompile quantize`, or a plan file, that gives each layer's widths instead."""

    @cached_property
    def planned(self) -> Plan | None:
        return read_plan(Path(self.plan).expanduser()) if self.plan else None

    def globs(self) -> tuple[str, ...]:
        return self.layers or (("*",) if self.plan else ())

    def attach(self, net: Network, claims: Claims) -> None:
        if self.planned is not None:
            if missing := [path for path in claims["weight"] if path not in self.planned]:
                raise QCompileError(f"the plan {self.plan} has no layer {missing[0]!r}")
            claims = {
                "weight": tuple(p for p in claims["weight"] if self.planned[p].weights != REAL),
                "input": tuple(p for p in claims["input"] if self.planned[p].activations != REAL),
            }
        super().attach(net, claims)

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        groups = layer.geometry.groups
        return LearnedStepWeights(layer.weight, self._widths(layer), groups, bool(self.plan))

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return LearnedStepActivations(self._widths(layer), layer.in_channels if self.plan else None)

    def _widths(self, layer: QuantizedLayer) -> Widths:
        return self.planned[layer.path] if self.planned else Widths(self.w, self.a)
