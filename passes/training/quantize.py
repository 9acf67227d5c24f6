"""Puts quantizers on layers."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from qcompile.frontend.torch.network import Network
from qcompile.passes.training.base import TrainingPass
from qcompile.quantizers import Accumulator, QuantizedLayer


@dataclass(frozen=True)
class InsertQuantizers(TrainingPass):
    """Make each listed layer a `QuantizedLayer`, and fill its `slot` with what `make` returns."""

    paths: tuple[str, ...]
    slot: str  # "weight", "bias" or "input"
    make: Callable[[QuantizedLayer], nn.Module | None]

    def edit(self, net: Network) -> None:
        for path in self.paths:
            layer = net.get_submodule(path)
            if not isinstance(layer, QuantizedLayer):
                layer = QuantizedLayer(layer, path)
                net.add_submodule(path, layer)
            setattr(layer, f"{self.slot}_quantizer", self.make(layer))


@dataclass(frozen=True)
class InsertAccumulators(TrainingPass):
    """Give each listed `QuantizedLayer`, and its copies, the accumulator that `make` returns."""

    paths: tuple[str, ...]
    make: Callable[[QuantizedLayer], Accumulator | None]

    def edit(self, net: Network) -> None:
        for layer in list(net.modules()):
            if isinstance(layer, QuantizedLayer) and layer.path in self.paths:
                layer.accumulator = self.make(layer)
