"""What each choice of widths costs a layer: time, bytes and accuracy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qcompile.common.integers import ceil_div
from qcompile.common.plans import FLOAT, REAL, Plan, Widths
from qcompile.ir import Array, Graph, ops
from qcompile.post_training.execution import as_tensor
from qcompile.post_training.fidelity import Measure, compare
from qcompile.post_training.fitting import fit_layer, fitting_work
from qcompile.post_training.frontier import Frontier
from qcompile.post_training.grids import survey_of, weight_error
from qcompile.post_training.layers import FittedLayer, Grid, Layer
from qcompile.post_training.progress import Advance
from qcompile.quantizers.ranges import NEGLIGIBLE, least_error_clip, weight_levels

WEIGHT_BITS, ACTIVATION_BITS = (2, 3, 4, 5, 6, 7, 8), (4, 5, 6, 7, 8, REAL)
CHOICES = (*(Widths(w, a) for w in WEIGHT_BITS for a in ACTIVATION_BITS), FLOAT)

PROBE = Widths(5, 6)
"""Each layer is tried at these widths. Narrower ones might ruin the model, and say nothing."""
PROBED_SAMPLES, PROBE_FITTING_SAMPLES = 16, 48


@dataclass(frozen=True)
class Options:
    """Tables with a row for each of `names` and a column for each of `CHOICES`."""

    names: list[str]
    ms: Array
    bytes: Array
    drop: Array  # in points, if no other layer made up for it

    def plan(self, picks: Array) -> Plan:
        return {name: CHOICES[pick] for name, pick in zip(self.names, picks, strict=True)}


def measure_options(
    layers: Sequence[Layer],
    samples: Frontier,
    measure: Measure,
    estimate_ms: Callable[[Graph], float],
    advance: Advance,
) -> Options:
    names = list(dict.fromkeys(layer.name for layer in layers))
    ms, sizes, drop = np.zeros((3, len(names), len(CHOICES)))
    probed = samples.first(min(PROBED_SAMPLES, samples.samples // 4))
    others = range(min(probed.batches, samples.batches - 1), samples.batches)
    fitting = samples.subset(others).first(PROBE_FITTING_SAMPLES)
    exact, total_work = probed.outputs(), sum(map(fitting_work, layers))
    times: dict[object, list[float]] = {}

    for layer in layers:
        probed, fitting = probed.advanced(layer.position), fitting.advanced(layer.position)

        def drop_with(substitute: Callable[[Tensor], Tensor]) -> float:
            rough = probed.outputs({layer.node: substitute})  # noqa: B023
            return compare(measure, exact, rough).drop

        row, conv = names.index(layer.name), layer.conv
        shape = conv.weight.shape, conv.window, layer.node.input.type
        if shape not in times:
            times[shape] = [estimate_ms(_alone(layer, widths)) for widths in CHOICES]
        ms[row] += times[shape]
        sizes[row] += [ceil_div(conv.values.size * widths.weights, 8) for widths in CHOICES]
        drop[row] += _drops(layer, fitting, drop_with)
        advance(fitting_work(layer) / total_work)
    return Options(names, ms, sizes, drop)


def _drops(
    layer: Layer, samples: Frontier, drop_with: Callable[[Callable[[Tensor], Tensor]], float]
) -> list[float]:
    """Each side is measured at one width, and scaled to the rest by the layer's own error."""
    fitted = fit_layer(layer, PROBE, samples, samples)
    grid = fitted.grid
    assert grid
    survey, units = survey_of(samples.values[layer.node.input]), 1 / grid.gain
    centre = survey.pixels.mean(0) * float(survey.is_signed and not layer.is_padded)
    weight_errors = {bits: weight_error(layer, survey, units, bits) for bits in WEIGHT_BITS}
    input_errors = {
        bits: least_error_clip(survey, bits, centre, units, layer.importance).error
        for bits in ACTIVATION_BITS[:-1]
    }

    def with_rounded_weights(x: Tensor) -> Tensor:
        return replace(fitted, grid=None)(grid.unrounded(x))

    bias = (survey.pixels - grid.restored(survey.pixels)).mean(0)  # which fitting would remove

    def with_rounded_inputs(x: Tensor) -> Tensor:
        return layer(grid.restored(x) + bias)

    per_weight_error = drop_with(with_rounded_weights) / (weight_errors[PROBE.weights] + NEGLIGIBLE)
    per_input_error = drop_with(with_rounded_inputs) / (
        input_errors[PROBE.activations] + NEGLIGIBLE
    )
    return [
        per_weight_error * weight_errors.get(widths.weights, 0)
        + per_input_error * input_errors.get(widths.activations, 0)
        for widths in CHOICES
    ]


def stand_in(layer: Layer, widths: Widths) -> FittedLayer:
    """A layer as large and as slow as a fitted one, though its results are wrong."""
    levels, weight = weight_levels(widths.weights), as_tensor(layer.conv.values)
    root_mean_square = weight.flatten(1).square().mean(1).sqrt() + NEGLIGIBLE
    steps = weight * (len(levels) ** 0.8 / 3.5 / root_mean_square).view(-1, 1, 1, 1)
    varied = partial(torch.linspace, 1, 2)  # equal values would be stored only once
    channels, grid = layer.node.input.type.channels, None
    if widths.activations != REAL:
        grid = Grid(varied(channels), varied(channels), 0, 2**widths.activations - 1)
    return FittedLayer(layer, grid, levels, steps, varied(len(weight)), varied(len(weight)))


def _alone(layer: Layer, widths: Widths) -> Graph:
    height, width, channels = layer.node.input.type.shape
    x = ops.Input((channels, height, width))()
    if widths == FLOAT:  # with a bias, as it has in the model
        return Graph.of([x], [ops.Affine(shift=1.0)(layer.node.on(x))])
    return Graph.of([x], [stand_in(layer, widths).nodes(x)])
