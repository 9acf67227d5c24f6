"""Fits one layer, so that the quantized network's input gives the float network's output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qcompile.common.integers import ceil_div
from qcompile.common.plans import REAL, Widths
from qcompile.post_training.execution import padded
from qcompile.post_training.frontier import Frontier
from qcompile.post_training.grids import choose_grid
from qcompile.post_training.layers import FittedLayer, Grid, Layer
from qcompile.post_training.rounding import BLOCK, round_with_feedback
from qcompile.quantizers.ranges import NEGLIGIBLE, draw, least_error_steps, weight_levels

LEAST_PATCHES, PATCHES_PER_WEIGHT = 8_000, 6
CHEAP_PATCHES, CHEAP_WORK = 16_000, 10**10
LARGEST_FAN_IN = 10_000
"""A wider layer's covariance would take too much memory, so its weights are simply rounded."""
PANEL = 384  # rows of the covariance that are summed at once; only its lower triangle is needed
STEP_WIDENING, MOST_WIDENED_LEVELS = 1.07, 32
"""Feedback spreads the weights, so a step that clips must be wider than suits plain rounding."""
STEP_SPREAD, MOST_TRIES, TRYING_WORK = 0.15, 32, 10**9

# The weights of the prior in `_regularised`.
LEAST_DOUBT, DOUBT_PER_PATCH, COHERENCE, QUIET_SHARE, RIDGE = 0.01, 1.0, 0.1, 0.3, 0.001


@dataclass(frozen=True)
class Moments:
    """Of the patches that a layer reads, and of what its float weights get wrong from them.

    Each has the groups as its first axis. A patch is a row of fan-in values.
    """

    patches: int
    mean: Tensor  # [groups, 1, fan-in]
    variance: Tensor  # [groups, 1, fan-in]
    covariance: Tensor | None  # [groups, fan-in, fan-in]
    mean_miss: Tensor  # [groups, 1, filters]
    miss_covariance: Tensor  # [groups, fan-in, filters]


def fit_layer(
    layer: Layer, widths: Widths, exact: Frontier, rough: Frontier, positions: Tensor | None = None
) -> FittedLayer:
    """Both frontiers stand just before the layer: the float network's, and the quantized one's.

    `positions` weighs the pixels of its result.
    """
    grid, weight = None, layer.weight
    offset = torch.zeros(weight.shape[:2])
    if widths.activations != REAL:
        grid = choose_grid(layer, rough.values[layer.node.input], widths)
        weight = weight / layer.by_input(grid.gain)
        offset = (weight * layer.by_input(grid.offset)).sum((2, 3))
    weight, levels = weight.flatten(2), weight_levels(widths.weights)
    moments = _measure(layer, grid, weight, exact, rough, positions)
    steps, scale = _solve(weight, moments, layer.conv.window.taps, levels)

    rounded = steps.clamp(levels[0], levels[-1]).round() * scale[..., None]
    shift = (moments.mean_miss + moments.mean @ (weight - rounded).mT)[:, 0] - offset
    steps = steps.reshape(layer.conv.weight.shape)
    return FittedLayer(layer, grid, levels, steps, scale.flatten(), shift.flatten())


def fitting_work(layer: Layer) -> float:
    """Roughly the multiplications that `fit_layer` and its frontiers take for 100 samples."""
    output, conv = layer.node.type, layer.conv
    patches = min(100 * output.pixels, _patch_count(conv.fan_in))
    moving = 100 * output.pixels * output.channels * (conv.fan_in + 200)
    return moving + conv.groups * patches * min(conv.fan_in, LARGEST_FAN_IN) ** 2 + 1e10


def _patch_count(fan_in: int) -> int:
    return max(
        LEAST_PATCHES, PATCHES_PER_WEIGHT * fan_in, min(CHEAP_PATCHES, CHEAP_WORK // fan_in**2)
    )


def _solve(weight: Tensor, moments: Moments, taps: int, levels: range) -> tuple[Tensor, Tensor]:
    """The weights in steps, ready to round, and each filter's step."""
    if moments.covariance is None:
        step, _ = least_error_steps(weight, moments.variance + moments.variance.mean(), levels)
        return weight / step[..., None], step

    covariance = _regularised(moments.covariance, taps, moments.patches)
    energy = covariance.diagonal(dim1=1, dim2=2)[:, None]
    order = energy.mean((0, 1)).argsort(stable=True)  # the strongest inputs are rounded first
    factor = torch.linalg.cholesky(covariance[:, order[:, None], order])
    correction = torch.linalg.solve_triangular(
        factor, moments.miss_covariance[:, order], upper=False
    )
    correction = torch.linalg.solve_triangular(factor.mT, correction, upper=True)
    refitted = weight[..., order] + correction.mT
    step, _ = least_error_steps(refitted, energy[..., order], levels)
    step = step * (STEP_WIDENING if len(levels) <= MOST_WIDENED_LEVELS else 1)
    steps, step = _best_rounding(refitted, step, factor, levels)
    return steps[..., order.argsort()], step


def _best_rounding(
    weight: Tensor, step: Tensor, factor: Tensor, levels: range
) -> tuple[Tensor, Tensor]:
    """Rounds with several steps near `step`, and keeps each filter's best.

    The smaller a filter is, the more its error varies by chance, and the cheaper a try is.
    """
    groups, filters, fan_in = weight.shape
    tries = max(1, min(MOST_TRIES, TRYING_WORK // (weight.numel() * max(fan_in, BLOCK))))
    spread = STEP_SPREAD if len(levels) <= MOST_WIDENED_LEVELS else STEP_SPREAD / 2
    changes = 1 + spread * ((torch.arange(tries) + 0.5) * 2 / tries - 1)
    step = step[:, None] * changes[:, None]  # [groups, tries, filters]
    steps = round_with_feedback((weight[:, None] / step[..., None]).flatten(1, 2), factor, levels)

    # With the integers settled, least squares gives a slightly better step.
    got = (steps.clamp(levels[0], levels[-1]).round() @ factor).view(groups, tries, filters, -1)
    wanted, power = (weight @ factor)[:, None], got.square().sum(3)
    step = torch.where(power > 0, (got * wanted).sum(3) / power, step)
    best = (got * step[..., None] - wanted).square().sum(3).argmin(1, keepdim=True)
    steps = steps.reshape(got.shape).take_along_dim(best[..., None], 1)
    return steps[:, 0], step.take_along_dim(best, 1)[:, 0]


def _regularised(covariance: Tensor, taps: int, patches: int) -> Tensor:
    """Adds, in place, what can be expected of samples that were not seen.

    A few photos leave many directions of a wide layer's input unexplored, and rounding would hide
    its error there. Unseen inputs are taken to have independent channels, of which even the quiet
    ones may fire, and to vary from tap to tap as the seen ones do. Errors that are alike at all
    taps count extra, since pooling does not average them away.
    """
    groups, fan_in, _ = covariance.shape
    by_tap = covariance.view(groups, taps, -1, taps, fan_in // taps)
    within_channels = by_tap.diagonal(dim1=2, dim2=4)  # [groups, taps, taps, channels]
    variance = within_channels.diagonal(dim1=1, dim2=2).mean(2).clamp(min=0)
    typical = variance.mean(1, keepdim=True)
    typical = torch.where(typical > NEGLIGIBLE, typical, 1.0)
    correlation = within_channels.mean(3) / typical[..., None] + 0.02 * torch.eye(taps)
    doubt = LEAST_DOUBT + DOUBT_PER_PATCH * fan_in / patches
    pattern = doubt * correlation + (COHERENCE + doubt) * (taps > 1 and fan_in > taps)
    within_channels += pattern[..., None] * (variance + QUIET_SHARE * typical)[:, None, None]
    covariance.diagonal(dim1=1, dim2=2).add_(RIDGE * typical)
    return covariance


def _measure(
    layer: Layer,
    grid: Grid | None,
    weight: Tensor,
    exact: Frontier,
    rough: Frontier,
    positions: Tensor | None,
) -> Moments:
    """`weight` is [groups, filters, fan-in], for inputs on the grid."""
    groups, filters, fan_in = weight.shape
    source, random = layer.node.input, torch.Generator().manual_seed(0)
    per_batch = ceil_div(_patch_count(fan_in), rough.batches)
    count, origin = 0, None
    total, squares = torch.zeros(2, groups, 1, fan_in)
    total_miss, cross = torch.zeros(groups, 1, filters), torch.zeros(groups, fan_in, filters)
    products = torch.zeros(groups, fan_in, fan_in) if fan_in <= LARGEST_FAN_IN else None

    for index in range(rough.batches):
        seen, true = rough.values[source][index], exact.values[source][index]
        if grid:
            seen, true = grid(seen), grid.unrounded(true)
        outputs = len(seen) * layer.node.type.pixels
        chosen = draw(outputs, per_batch, random)
        if positions is not None:  # a pixel that weighs more is taken several times
            repeats = (positions - 1).repeat(len(seen)) * len(chosen) / outputs
            chosen = torch.cat([chosen, torch.repeat_interleave(repeats.round().long())])
        patches = _patches(layer, seen, chosen)
        misses = _patches(layer, true - seen, chosen) @ weight.mT
        if layer.shortcut:  # the layer can also make up for the error of what it is added to
            drift = exact.values[layer.shortcut][index] - rough.values[layer.shortcut][index]
            misses += drift.reshape(-1, groups, filters)[chosen].transpose(0, 1)
        if origin is None:  # sums about a point near the mean lose little to float rounding
            origin = patches.mean(1, keepdim=True)
        patches = patches - origin
        count += len(chosen)
        total += patches.sum(1, keepdim=True)
        squares += patches.square().sum(1, keepdim=True)
        total_miss += misses.sum(1, keepdim=True)
        cross.baddbmm_(patches.mT, misses)
        if products is not None:
            _add_lower_products(products, patches)

    assert origin is not None
    mean, mean_miss = total / count, total_miss / count
    if products is not None:
        products = products.div_(count).baddbmm_(mean.mT, mean, alpha=-1).tril_()
        products += products.tril(-1).mT
    variance = (squares / count - mean.square()).clamp(min=0)
    miss_covariance = cross / count - mean.mT @ mean_miss
    return Moments(count, origin + mean, variance, products, mean_miss, miss_covariance)


def _add_lower_products(products: Tensor, patches: Tensor) -> None:
    for start in range(0, patches.shape[2], PANEL):
        stop = start + PANEL
        products[:, start:stop, :stop].baddbmm_(patches[..., start:stop].mT, patches[..., :stop])


def _patches(layer: Layer, x: Tensor, chosen: Tensor) -> Tensor:
    """[groups, patches, fan-in]: the inputs under the chosen output pixels of a batch."""
    window, (height, width, _) = layer.conv.window, layer.node.type.shape
    x = padded(x, window).contiguous()
    (down, across), (tap_down, tap_across) = window.stride, window.dilation
    rows, columns = x.shape[1:3]
    sample, row, column = chosen // (height * width), chosen // width % height, chosen % width
    corners = (sample * rows + row * down) * columns + column * across
    taps = torch.arange(window.size[0])[:, None] * tap_down * columns
    taps = taps + torch.arange(window.size[1]) * tap_across
    pixels = x.flatten(0, 2).index_select(0, (corners[:, None] + taps.flatten()).flatten())
    grouped = pixels.view(len(chosen), window.taps, layer.conv.groups, -1)
    return grouped.permute(2, 0, 1, 3).flatten(2).contiguous()
