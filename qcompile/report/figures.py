"""The report's pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qcompile import ir
from qcompile.common.integers import ceil_div
from qcompile.ir import Array, Node, ops

COLUMNS, PANEL_INCHES, MOST_PANELS, EPOCHS_SHOWN, MOST_MARKED_LEVELS = 3, (3.6, 2.4), 60, 4, 32
MOST_LEGEND_ENTRIES = 6


def _panels(titles: Sequence[str], height: float = PANEL_INCHES[1]) -> tuple[Figure, list[Axes]]:
    titles = titles[:MOST_PANELS]
    rows = ceil_div(len(titles), COLUMNS)
    figure = Figure((COLUMNS * PANEL_INCHES[0], rows * height), layout="constrained")
    panels = [figure.add_subplot(rows, COLUMNS, number + 1) for number in range(len(titles))]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, fontsize=10, parse_math=False)
        panel.tick_params(labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def curves(rows: Sequence[dict[str, float]]) -> Figure | None:
    """A panel for each metric; one that is kept for each layer has a line for each."""
    groups: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for row in rows for key in row if key not in ("epoch", "step")):
        groups.setdefault("/".join(key.split("/")[:2]), []).append(key)
    if not groups:
        return None
    figure, panels = _panels(list(groups))
    for panel, (title, keys) in zip(panels, groups.items(), strict=False):
        for key in keys:
            points = np.array([(row["epoch"], row[key]) for row in rows if key in row])
            panel.plot(*points.T, ".-", label=key.removeprefix(f"{title}/").replace("$", r"\$"))
        panel.set_xlabel("epoch", fontsize=8)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        if 1 < len(keys) <= MOST_LEGEND_ENTRIES:
            panel.legend(fontsize=7, frameon=False)
    return figure


def histograms(epochs: Sequence[dict[str, Any]]) -> Figure | None:
    """Each layer's real weights, at a few epochs."""
    if not (epochs and epochs[0]):
        return None
    figure, panels = _panels(list(epochs[0]))
    shown = np.unique(np.linspace(0, len(epochs) - 1, EPOCHS_SHOWN).round().astype(int))
    for panel, layer in zip(panels, epochs[0], strict=False):
        for epoch in shown:
            limit, counts = epochs[epoch][layer]["limit"], epochs[epoch][layer]["counts"]
            edges, last = np.linspace(-limit, limit, len(counts) + 1), bool(epoch == shown[-1])
            panel.stairs(counts, edges, fill=last, alpha=0.8, label=f"epoch {epoch + 1}")
        panel.set_yscale("log")
    panels[0].legend(fontsize=7, frameon=False)
    return figure


def trade_off(costs: dict[str, Any]) -> Figure:
    """The accuracy that `quantize` expects to lose at each speed, and the plans that it tried."""
    figure = Figure((7, 3.6), layout="constrained")
    panel = figure.add_subplot(
        xlabel=f"estimated ms on {costs['target']}", ylabel="estimated points lost"
    )
    for key, style, label in (("curve", "-", "predicted"), ("tried", "o", "tried")):
        if points := costs[key]:
            panel.plot([x["ms"] for x in points], [x["drop"] for x in points], style, label=label)
    panel.plot(costs["float_estimated_ms"], 0, "ks", label="float")
    panel.plot(costs["estimated_ms"], costs["estimated_drop"], "r*", ms=14, label="this run")
    panel.legend(frameon=False)
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def layer_errors(layers: Sequence[dict[str, Any]]) -> Figure:
    """A bar for each layer, labelled with its widths."""
    figure = Figure((7, 0.8 + 0.2 * len(layers)), layout="constrained")
    panel = figure.add_subplot(xlabel="error, % of the deviation of the layer's output")
    bars = panel.barh(range(len(layers)), [100 * layer["error"] for layer in layers])
    panel.bar_label(bars, [layer["bits"] for layer in layers], fontsize=8, padding=3)
    names = [layer["name"] for layer in layers]
    panel.set_yticks(range(len(layers)), names, fontsize=8, parse_math=False)
    panel.set_ylim(len(layers), -1)
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def codebooks(graph: ir.Graph) -> Figure | None:
    """How many weights take each level. Levels that differ by filter are shown by their rank."""
    layers = {
        n.name: n.op.weight
        for n in graph.nodes
        if isinstance(n.op, ops.Conv) and isinstance(n.op.weight, ir.Codebook)
    }
    if not layers:
        return None
    figure, panels = _panels(list(layers), height=1.8)
    for panel, codebook in zip(panels, layers.values(), strict=False):
        counts = np.bincount(codebook.indices.ravel(), minlength=codebook.levels.shape[1])
        levels = codebook.levels[0] if len(codebook.levels) == 1 else np.arange(len(counts))
        panel.bar(
            levels,
            counts,
            max(0.8, np.ptp(levels) / 40) if len(levels) <= MOST_MARKED_LEVELS else 1,
            log=True,
        )
        panel.set_ylim(bottom=1)
        if len(levels) <= 8:
            panel.set_xticks(levels)
    return figure


def channel_graphs(graph: ir.Graph) -> Figure | None:
    """For each layer whose channels adjust each other's sums, which adjusts which."""
    matrices: dict[Node, Array] = {}
    for node in graph.nodes:
        chain = ir.match(node, ops.Conv, ops.Decode, ops.Threshold, ops.Conv)
        if (
            chain
            and isinstance(node.op, ops.Conv)
            and node.type.shape == chain[-1].type.shape
            and node.op.window.taps == 1
        ):
            strength = np.sign(node.op.values[:, 0, 0].T) * len(chain[2].type.levels)
            matrices[chain[-1]] = matrices.get(chain[-1], 0) + strength
    if not matrices:
        return None
    figure, panels = _panels([layer.name for layer in matrices], height=3.3)
    for panel, matrix in zip(panels, matrices.values(), strict=False):
        limit = np.abs(matrix).max()
        image = panel.imshow(matrix, "RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
        panel.set(xlabel="student", ylabel="teacher")
        figure.colorbar(image, label="K", shrink=0.7)
    return figure
