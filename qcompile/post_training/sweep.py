"""Quantizes every layer in turn, each making up for the errors of those before it."""

from collections.abc import Iterator, Sequence

from qcompile.common.plans import FLOAT, Plan
from qcompile.ir import Graph, Node
from qcompile.post_training.fitting import fit_layer, fitting_work
from qcompile.post_training.frontier import Frontier, needed_after
from qcompile.post_training.layers import FittedLayer, Layer
from qcompile.post_training.learning import learn_block
from qcompile.post_training.progress import Advance
from qcompile.post_training.saliency import position_weights

LEAST_BLOCK_LAYERS, MOST_BLOCK_LAYERS = 2, 6


def sweep(
    layers: Sequence[Layer], plan: Plan, samples: Frontier, advance: Advance, steps: int = 0
) -> dict[Node, FittedLayer]:
    """With `steps`, each block of layers then learns its rounding for so many steps."""
    fitted: dict[Node, FittedLayer] = {}
    total_work = sum(map(fitting_work, layers))
    exact = rough = samples.advanced(layers[0].position)
    positions = position_weights(layers, exact)
    for block, stop in _blocks(samples.graph, layers):
        start = rough if steps else None
        for layer in block:
            exact, rough = exact.advanced(layer.position), rough.advanced(layer.position, fitted)
            if plan[layer.name] != FLOAT:
                fitted[layer.node] = fit_layer(
                    layer, plan[layer.name], exact, rough, positions.get(layer.node)
                )
            advance(fitting_work(layer) / total_work)
        if start:
            exact = exact.advanced(stop)
            own = {layer.node: fitted[layer.node] for layer in block if layer.node in fitted}
            fitted |= learn_block(own, start, exact, steps)
            rough = start.advanced(stop, fitted)
    return fitted


def _blocks(graph: Graph, layers: Sequence[Layer]) -> Iterator[tuple[list[Layer], int]]:
    """Runs of layers, each with the position where the next begins.

    A block ends where a single tensor carries everything onwards, as after a residual sum.
    """
    block: list[Layer] = []
    for layer in layers:
        is_waist = len(needed_after(graph, layer.position)) == 1
        if len(block) >= (LEAST_BLOCK_LAYERS if is_waist else MOST_BLOCK_LAYERS):
            yield block, layer.position
            block = []
        block.append(layer)
    yield block, len(graph.nodes)
