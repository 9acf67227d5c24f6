"""The `quantize` command."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcompile.cli.common import AsJson, Classes, Mean, Std, read_classes
from qcompile.cli.compiling import Outputs


def quantize(
    model: Annotated[
        str, Argument(help="A run, an ONNX file, timm/NAME, or what `train --model` takes.")
    ],
    data: Annotated[
        str, Option(help="A folder of photos, a .npy of ready inputs, or any data set.")
    ],
    init: Annotated[
        str | None, Option(metavar="WEIGHTS", help="A run, a state dict or a Hugging Face name.")
    ] = None,
    bits: Annotated[
        str | None, Option(metavar="W/A", help="Widths of weights and activations, such as 4/8.")
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(
            metavar="POINTS", help="The accuracy that the fastest widths may lose; by default 1."
        ),
    ] = None,
    max_bytes: Annotated[
        int | None, Option(metavar="N", help="The most that the build's weights may take.")
    ] = None,
    target: Annotated[str, Option(help="The target whose time counts, as for `build`.")] = "host",
    samples: Annotated[
        int | None,
        Option(metavar="N", help="How many to use, by default 160; a fifth is held out."),
    ] = None,
    effort: Annotated[str, Option(help="quick, or thorough to learn the rounding too.")] = "quick",
    input_shape: Annotated[
        str | None, Option(metavar="3x224x224", help="One sample's, if the model leaves it open.")
    ] = None,
    outputs: Outputs = None,
    mean: Mean = None,
    std: Std = None,
    classes: Classes = None,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="By default a new folder in runs/.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Quantize a trained model from about a hundred samples, without training or labels."""
    from qcompile.api.metadata import with_metadata
    from qcompile.api.quantizing import DEFAULT_SAMPLES, REPORT_KEY, Settings
    from qcompile.api.runs import Run
    from qcompile.frontend.onnx.inputs import parse_shape
    from qcompile.training.quantizing import quantize_to_run
    from qcompile.training.trained import open_trained

    count = DEFAULT_SAMPLES if samples is None else samples
    settings = Settings(bits, max_drop, max_bytes, target, count, effort)
    if out:
        Run(out).check_unused()  # before the slow work
    trained = open_trained(
        model, init, parse_shape(input_shape) if input_shape else None, data, outputs
    )
    graph = with_metadata(trained.graph, mean, std, read_classes(classes))
    run = quantize_to_run(replace(trained, graph=graph), model, data, settings, out)

    record = run.record()
    if as_json:
        print(json.dumps({"run": str(run.folder), **record[REPORT_KEY], **record["results"]}))
        return
    results = record["results"].items()
    figures = [f"{split} {k} {v:.4f}" for split, metrics in results for k, v in metrics.items()]
    print(run.folder, *figures, sep="  ")
