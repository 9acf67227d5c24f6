"""Puts quantizers on layers."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from qcompile.frontend.network import Network
from qcompile.passes.training.base import TrainingPass
from qcompile.quantizers import QuantizedLayer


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
                layer = QuantizedLayer(layer)
                net.add_submodule(path, layer)
            setattr(layer, f"{self.slot}_quantizer", self.make(layer))
