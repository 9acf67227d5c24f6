"""`qcompile quantize`: from a trained model to a run, which `train` can continue from."""

import re
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors.torch import save

from qcompile import ir
from qcompile.api.quantizing import REPORT_KEY, Settings, quantize_graph
from qcompile.api.runs import Run
from qcompile.api.sampling import open_samples, scores_on_test_split
from qcompile.common.files import staged
from qcompile.common.plans import write_plan
from qcompile.frontend.torch.batches import input_batches
from qcompile.post_training.handover import training_state
from qcompile.training.trained import Trained


def quantize_to_run(
    trained: Trained, source: str, data: str, settings: Settings, out: Path | None
) -> Run:
    """`source` is what the user called the model."""
    graph = trained.graph
    opened = open_samples(data, graph)
    trial = quantize_graph(graph, input_batches(opened.samples, graph.input_shapes), settings)
    # The report stays in the run's record; a build has no use for it.
    result, results = replace(trial.graph, metadata=graph.metadata), {}
    if opened.labelled:
        results["test"] = scores_on_test_split(result, opened.labelled)
        results["float test"] = scores_on_test_split(graph, opened.labelled)

    record: dict[str, Any] = {
        "recipe": {"model": trained.spec} if trained.spec else {},
        "quantize": {"model": source, "data": data, **asdict(settings)},
        "versions": {name: version(name) for name in ("qcompile", "torch", "numpy")},
        "shape": list(graph.input_shapes[0]),
        "preprocess": graph.metadata.get("preprocess"),
        "classes": list(graph.metadata.get("classes") or ()),
        REPORT_KEY: trial.graph.metadata[REPORT_KEY],
        "results": results,
    }
    with Run.claim(out, _default_name(source, settings)) as run:
        with staged(run.folder) as draft:
            ir.save(result, draft)
            write_plan(trial.plan, draft)
            if trained.state:
                state = training_state(trained.state, trial.fitted.values(), trial.plan)
                tensors = {key: value.clone().contiguous() for key, value in state.items()}
                (draft / run.weights_file.name).write_bytes(save(tensors))
        run.write_record(record)
        run.mark_latest()
    return run


def _default_name(source: str, settings: Settings) -> str:
    path = Path(source)
    name = path.resolve().name if path.is_dir() else Path(source.partition(":")[0]).stem
    widths = "w{}a{}".format(*re.findall(r"\d+", settings.bits)) if settings.bits else "quantized"
    return re.sub(r"[^\w-]+", "-", f"{name}-{widths}")
