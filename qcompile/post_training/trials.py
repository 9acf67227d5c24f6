"""Quantizes a model by one plan, and measures the result on the held-out samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from qcompile.common.integers import ceil_div
from qcompile.common.plans import BYTES, FLOAT, Plan, Widths
from qcompile.errors import QCompileError
from qcompile.ir import Graph, Node, ops
from qcompile.post_training.fidelity import Fidelity, check_finite, choose_measure, compare
from qcompile.post_training.layers import FittedLayer, float_layers, with_layers
from qcompile.post_training.options import stand_in
from qcompile.post_training.progress import Progress
from qcompile.post_training.samples import Samples, with_more_views
from qcompile.post_training.sweep import sweep

HELD_OUT_VIEWS = 40


class Effort(NamedTuple):
    views: int  # photos are mirrored and zoomed until there are about this many
    steps: int  # of learned rounding, for each block
    work: float  # about how long it takes, beside a quick pass


QUICK, THOROUGH = Effort(0, 0, 1), Effort(560, 400, 13)
EFFORTS = {"quick": QUICK, "thorough": THOROUGH}


class Costs(NamedTuple):
    """What a frozen graph would take on the target."""

    ms: Callable[[Graph], float]
    bytes: Callable[[Graph], int]


@dataclass(frozen=True)
class Trial:
    plan: Plan
    fitted: Mapping[Node, FittedLayer]
    graph: Graph
    fidelity: Fidelity
    ms: float
    bytes: int


class Bench:
    """A float graph, its samples and a target: all that stays the same from trial to trial."""

    def __init__(self, samples: Samples, costs: Costs, progress: Progress) -> None:
        self.graph, self.samples = samples.fitting.graph, samples
        self.costs, self.progress = costs, progress
        self.layers = float_layers(self.graph)
        if not self.layers:
            raise QCompileError("the model has no float convolution or dense layer to quantize")
        views = ceil_div(HELD_OUT_VIEWS, samples.held_out.samples)
        self.held_out = with_more_views(samples.held_out, views)
        self.exact = self.held_out.outputs()
        check_finite(self.exact)
        self.measure = choose_measure(samples.fitting)

    def uniform_plan(self, widths: Widths) -> Plan:
        """The first, last and depthwise layers keep 8 bits: they are small, and delicate."""
        wide = {self.layers[0].name, *self._last_layers()}
        wide.update(layer.name for layer in self.layers if layer.is_depthwise)
        if all(layer.name in wide for layer in self.layers):
            wide.clear()
        widest = Widths(BYTES.weights, max(BYTES.activations, widths.activations))
        return {layer.name: widest if layer.name in wide else widths for layer in self.layers}

    def likeness(self, plan: Plan) -> Graph:
        """A graph as large and as slow as the plan's, made in a moment. Its results are wrong."""
        planned = [(layer, plan[layer.name]) for layer in self.layers]
        return with_layers(self.graph, {x.node: stand_in(x, w) for x, w in planned if w != FLOAT})

    def run(self, plan: Plan, effort: Effort, title: str) -> Trial:
        fitting = self.samples.fitting
        fitting = with_more_views(fitting, ceil_div(effort.views, fitting.samples))
        advance = self.progress.stage(title, effort.work)
        fitted = sweep(self.layers, plan, fitting, advance, effort.steps)
        graph = with_layers(self.graph, fitted)
        fidelity = compare(self.measure, self.exact, self.held_out.outputs(fitted))
        return Trial(plan, fitted, graph, fidelity, self.costs.ms(graph), self.costs.bytes(graph))

    def layer_errors(self, trial: Trial) -> dict[str, float]:
        """Each layer's own error, as a share of its output's deviation, on held-out samples."""
        errors = dict.fromkeys(trial.plan, 0.0)
        values = self.held_out.first(16)
        for layer in self.layers:
            values = values.advanced(layer.position)
            if fitted := trial.fitted.get(layer.node):
                noise = signal = 0.0
                for x in values.values[layer.node.input]:
                    exact = layer(x)
                    noise += float((fitted(x) - exact).square().mean())
                    signal += float(exact.var(correction=0))
                errors[layer.name] = max(errors[layer.name], (noise / (signal or 1)) ** 0.5)
        return errors

    def _last_layers(self) -> set[str]:
        """Those from which an output is reached through no other layer."""
        last, seen, waiting = set(), set(), list(self.graph.outputs)
        while waiting:
            node = waiting.pop()
            if isinstance(node.op, ops.Convolution):
                last.add(node.name)
            elif node not in seen:
                seen.add(node)
                waiting += node.inputs
        return last
