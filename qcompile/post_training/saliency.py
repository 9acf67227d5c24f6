"""How much each position in a layer's result matters to the model's outputs.

A transformer's class token is one row in hundreds, is unlike the rest, and matters far more.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from qcompile.ir import Node
from qcompile.post_training.frontier import Frontier
from qcompile.post_training.layers import Layer

PROBED_SAMPLES = 8
UNEVEN = 3
"""A position is favoured only if it matters this many times as much as the mean in every sample.
An object matters that much too, but lies elsewhere in the next photo."""


def position_weights(layers: Sequence[Layer], samples: Frontier) -> dict[Node, Tensor]:
    """A weight for each pixel, for the layers in which a few pixels stand out."""
    relative: dict[Node, list[Tensor]] = {layer.node: [] for layer in layers}

    def watched(layer: Layer, x: Tensor) -> Tensor:
        def add(gradient: Tensor) -> None:
            energy = gradient.square().sum(3).flatten(1)
            relative[layer.node].append((energy / energy.mean(1, keepdim=True)).nan_to_num(0, 0))

        y = layer(x).requires_grad_()
        y.register_hook(add)
        return y

    probed, random = samples.first(PROBED_SAMPLES), torch.Generator().manual_seed(0)
    substitutes = {layer.node: partial(watched, layer) for layer in layers}
    with torch.enable_grad():
        for index in range(probed.batches):
            results = probed.run_batch(index, len(probed.graph.nodes), substitutes).values()
            if outputs := [y for y in results if y.requires_grad]:
                directions = [torch.randn(y.shape, generator=random) for y in outputs]
                torch.autograd.backward(outputs, directions)
    weights = {}
    for node, parts in ((node, parts) for node, parts in relative.items() if parts):
        by_sample = torch.cat(parts)
        if (stands_out := by_sample.amin(0) > UNEVEN).any():
            weights[node] = 1 + by_sample.mean(0) * stands_out
    return weights
