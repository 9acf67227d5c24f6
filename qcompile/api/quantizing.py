"""`quantize`: from a trained model and a few samples to a quantized graph, without training."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn

from qcompile import ir
from qcompile.api.building import estimate_bytes, estimate_ms
from qcompile.api.freezing import freeze
from qcompile.api.preparation import prepare
from qcompile.codegen.targets import find_target
from qcompile.common.plans import Widths
from qcompile.errors import QCompileError, look_up
from qcompile.frontend.torch.batches import Batch, input_batches
from qcompile.frontend.torch.network import Network
from qcompile.frontend.torch.precision import full_precision
from qcompile.post_training import budget
from qcompile.post_training.layers import folded
from qcompile.post_training.progress import showing_progress
from qcompile.post_training.samples import LEAST_SAMPLES, Samples
from qcompile.post_training.signature import input_shapes_in
from qcompile.post_training.trials import EFFORTS, Bench, Costs, Trial

log = logging.getLogger(__name__)

DEFAULT_DROP, DEFAULT_SAMPLES = 1.0, 160
ALARMING_DROP = 5.0
REPORT_KEY = "quantization"


@dataclass(frozen=True)
class Settings:
    """The options of `quantize`. Making one checks them, so that a mistake is refused at once."""

    bits: str | None = None
    max_drop: float | None = None
    max_bytes: int | None = None
    target: str = "host"
    samples: int = DEFAULT_SAMPLES
    effort: str = "quick"

    def __post_init__(self) -> None:
        if self.bits is not None:
            Widths.parse(self.bits)
            if self.max_drop is not None:
                raise QCompileError("give bits or max-drop, not both: a budget chooses the widths")
        for name, value in (("max-drop", self.max_drop), ("max-bytes", self.max_bytes)):
            if value is not None and not (
                isinstance(value, Real) and isfinite(value) and value > 0
            ):
                raise QCompileError(f"{name} must be a number above 0, not {value!r}")
        if not isinstance(self.samples, Integral) or self.samples < LEAST_SAMPLES:
            raise QCompileError(f"samples must be at least {LEAST_SAMPLES}, not {self.samples!r}")
        look_up("effort", self.effort, EFFORTS)
        find_target(self.target)


def quantize(
    model: nn.Module | ir.Graph,
    batches: Any,
    bits: str | None = None,
    *,
    max_drop: float | None = None,
    max_bytes: int | None = None,
    target: str = "host",
    samples: int = DEFAULT_SAMPLES,
    effort: str = "quick",
) -> ir.Graph:
    """A quantized graph of a trained model, which is left as it is.

    `batches` holds inputs that are ready for the model: a `DataLoader`, a `Dataset`, a list of
    batches or one array. Its first `samples` are used, and labels are ignored.

    `bits`, such as "4/8", gives the widths of weights and activations. Without it, each layer
    gets the widths that are fastest on `target`, among those that are expected to lose at most
    `max_drop` points of accuracy (by default 1) and that fit in `max_bytes`. `effort` is "quick"
    or "thorough". What it cost is in the result's `metadata["quantization"]`.
    """
    settings = Settings(bits, max_drop, max_bytes, target, samples, effort)
    model = freeze(model) if isinstance(model, Network) else model
    if isinstance(model, ir.Graph):
        return quantize_graph(model, input_batches(batches, model.input_shapes), settings).graph
    if not isinstance(model, nn.Module):
        raise QCompileError(
            f"quantize takes an nn.Module or a graph, not {type(model).__name__}; "
            "for an ONNX file, give qcompile.import_onnx(path)"
        )
    shapes, batches = input_shapes_in(batches, model)
    inputs: Iterator[Batch] = input_batches(batches, shapes)
    first = next(inputs)
    device = next(chain(model.parameters(), first)).device
    graph = freeze(prepare(model, [x[:2].to(device) for x in first], "float"))
    return quantize_graph(graph, chain([first], inputs), settings).graph


@torch.no_grad()
@full_precision()
def quantize_graph(graph: ir.Graph, batches: Iterable[Batch], settings: Settings) -> Trial:
    """The trial that was chosen. Its graph's metadata has the report."""
    effort, most_bytes = EFFORTS[settings.effort], int(settings.max_bytes or 0) or inf
    target = find_target(settings.target)
    costs = Costs(partial(estimate_ms, target=target), partial(estimate_bytes, target=target))
    samples = Samples.of(folded(graph), batches, settings.samples)
    search = None
    with showing_progress(effort.work if settings.bits else budget.usual_work(effort)) as progress:
        bench = Bench(samples, costs, progress)
        if settings.bits:
            trial = budget.run_uniform(bench, Widths.parse(settings.bits), most_bytes, effort)
        else:
            is_promised = settings.max_drop is not None or most_bytes == inf
            limits = budget.Budget(settings.max_drop or DEFAULT_DROP, most_bytes, is_promised)
            search = budget.Search(bench, limits)
            trial = search.run(effort)
        report = _report(bench, trial, search, settings.target)
    for line in describe_costs(report):
        log.info("%s", line)
    if trial.fidelity.drop > max(ALARMING_DROP, settings.max_drop or 0):
        warnings.warn(
            f"the quantized model is expected to lose {report['estimated_drop']:.0f} points; "
            "try more bits or bytes, a budget of accuracy, or fine-tuning with lsq",
            stacklevel=5,  # past two decorators, to the caller of `quantize`
        )
    metadata = {**graph.metadata, REPORT_KEY: report}
    return replace(trial, graph=replace(trial.graph, metadata=metadata))


def describe_costs(report: dict[str, Any]) -> list[str]:
    """The report's main figures, in words."""
    size, ms = report["weight_bytes"], report["estimated_ms"]
    float_ms = report["float_estimated_ms"]
    return [
        f"agreement with the float model: {report['agreement']:.1%} ({report['agreement_is']}, "
        f"on {report['held_out_samples']} held-out samples)",
        f"estimated loss of accuracy: {report['estimated_drop']:.2f} points",
        f"size: {size:,} bytes, from {report['float_weight_bytes']:,}",
        f"estimated time on {report['target']}: {ms:.3g} ms, from {float_ms:.3g}",
    ]


def _report(
    bench: Bench, trial: Trial, search: budget.Search | None, target: str
) -> dict[str, Any]:
    errors = bench.layer_errors(trial)
    return {
        "agreement": trial.fidelity.agreement,
        "agreement_is": bench.measure.agreement_is,
        "estimated_drop": min(100.0, trial.fidelity.drop),
        "fitted_samples": bench.samples.fitting.samples,
        "held_out_samples": bench.samples.held_out.samples,
        "weight_bytes": trial.bytes,
        "float_weight_bytes": bench.costs.bytes(bench.graph),
        "target": target,
        "estimated_ms": trial.ms,
        "float_estimated_ms": bench.costs.ms(bench.graph),
        "layers": [
            {"name": name, "bits": str(widths), "error": errors[name]}
            for name, widths in trial.plan.items()
        ],
        "tried": search.tried if search else [],
        "curve": search.curve() if search else [],
    }
