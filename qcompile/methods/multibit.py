"""Methods with more than two levels."""

from typing import Annotated, ClassVar

from pydantic import Field

from qcompile.common.plans import REAL
from qcompile.errors import QCompileError
from qcompile.methods.base import QuantizingMethod, Site
from qcompile.quantizers import ActivationQuantizer, QuantizedLayer, WeightQuantizer
from qcompile.quantizers.basis import BasisActivations, BasisWeights
from qcompile.quantizers.binary import SignWeights
from qcompile.quantizers.ternary import TernaryWeights, TrainedTernaryWeights
from qcompile.quantizers.uniform import (
    IntervalActivations,
    IntervalWeights,
    RangeActivations,
    SymmetricWeights,
    TanhWeights,
    UnitActivations,
)

LEAST_UNCLIPPED_BITS = 7


class TWN(QuantizingMethod):
    """Ternary weights with one scale a layer; real activations."""

    threshold: Annotated[float, Field(gt=0)] = 0.7

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return TernaryWeights(self.threshold)


class TTQ(QuantizingMethod):
    """Ternary weights with learned negative and positive levels; real activations."""

    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.05

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return TrainedTernaryWeights(layer.weight, self.threshold)


class ChosenWidths(QuantizingMethod):
    """`w` bits for weights and `a` for activations, where 32 leaves that side in float."""

    weight_widths: ClassVar[range] = range(1, 9)
    input_widths: ClassVar[range] = range(1, 9)
    w: int = 2
    a: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, widths in (("w", self.weight_widths), ("a", self.input_widths)):
            if getattr(self, key) not in (*widths, REAL):
                raise QCompileError(
                    f"method {self.name}: {key}={getattr(self, key)}: "
                    f"choose {widths[0]} to {widths[-1]} bits, or {REAL} for float"
                )

    def sites(self) -> tuple[Site, ...]:
        widths: dict[Site, int] = {"weight": self.w, "input": self.a}
        return tuple(site for site, bits in widths.items() if bits != REAL)


class DoReFa(ChosenWidths):
    """Uniform levels over tanh-squashed weights and activations clipped to [0, 1]."""

    rescale: bool = True

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return (
            SignWeights("layer", detach_scale=True)
            if self.w == 1
            else TanhWeights(self.w, self.rescale)
        )

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return UnitActivations(self.a, self.rescale)


class LQNet(ChosenWidths):
    """Levels that are sums of a basis fitted to each filter and to each layer's input."""

    weight_widths = input_widths = range(1, 5)

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return BasisWeights(layer.weight, self.w)

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return BasisActivations(self.a)


class QIL(ChosenWidths):
    """Uniform levels over learned intervals."""

    weight_widths = range(2, 9)
    rescale: bool = True

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        return IntervalWeights(layer.weight, self.w, self.rescale)

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        return IntervalActivations(self.a, self.rescale)


class Int8(ChosenWidths):
    """Symmetric weights by filter, and activations over their observed range."""

    yields_sites = True
    weight_widths = input_widths = range(2, 9)
    w: int = 8
    a: int = 8
    rescale: bool = True

    def weight_quantizer(self, layer: QuantizedLayer) -> WeightQuantizer:
        clips = self.rescale and self.w < LEAST_UNCLIPPED_BITS
        return SymmetricWeights(self.w, layer.weight if clips else None)

    def input_quantizer(self, layer: QuantizedLayer) -> ActivationQuantizer:
        has_own_ranges = self.rescale and layer.is_depthwise
        return RangeActivations(self.a, layer.in_channels if has_own_ranges else None)
