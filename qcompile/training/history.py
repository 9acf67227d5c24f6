"""What is measured as a run trains, and the files that show it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.api.runs import Run
from qcompile.common.files import staged
from qcompile.frontend.torch.freezer import eval_mode
from qcompile.quantizers import QuantizedLayer

BINS = 81  # odd, so that zero lies in the middle of one


@dataclass
class History:
    """Each epoch's measurements, and the best weights so far. A checkpoint holds all of it."""

    epochs: list[dict[str, float]] = field(default_factory=list)
    histograms: list[dict[str, Any]] = field(default_factory=list)  # for each epoch, by layer
    losses: list[float] = field(default_factory=list)  # of the epoch under way
    signs: Tensor | None = None  # of all quantized weights, when they were last looked at
    best_score: float = -inf
    best_state: dict[str, Any] | None = None

    def sign_flips(self, net: nn.Module) -> dict[str, float]:
        """The share of quantized weights whose sign has changed since the last call."""
        signs = [values.sign().flatten().to("cpu", torch.int8) for _, _, values in _weights(net)]
        before, self.signs = self.signs, torch.cat(signs) if signs else None
        if before is None or self.signs is None:
            return {}
        return {"sign_flips": int((before != self.signs).sum()) / len(before)}

    def add_histograms(self, net: nn.Module) -> None:
        """Record how each quantized layer's trainable values are spread."""

        def histogram(values: Tensor) -> dict[str, Any]:
            limit = float(values.abs().max()) or 1.0
            counts = values.float().cpu().histc(BINS, -limit, limit)
            return {"limit": limit, "counts": counts.long().tolist()}

        self.histograms.append({path: histogram(latent) for path, latent, _ in _weights(net)})

    def write(self, run: Run) -> None:
        for path, rows in ((run.metrics_file, self.epochs), (run.histograms_file, self.histograms)):
            with staged(path) as draft:
                draft.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _weights(net: nn.Module) -> Iterator[tuple[str, Tensor, Tensor]]:
    """For each layer with quantized weights: its path, the values that train, and those it uses."""
    for path, layer in net.named_modules():
        if isinstance(layer, QuantizedLayer) and layer.weight_quantizer:
            with torch.no_grad(), eval_mode(layer):
                values, scale, _ = layer.weight_quantizer(layer.weight)
                used = values * scale
            yield path, layer.weight.detach() if layer.weight.requires_grad else used, used
