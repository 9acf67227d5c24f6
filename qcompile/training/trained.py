"""Opens a trained model: a run, an ONNX file, a timm name, or a model with its weights."""

import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from qcompile import ir
from qcompile.api.exchange import import_onnx
from qcompile.api.freezing import freeze
from qcompile.api.preparation import prepare
from qcompile.api.runs import Run
from qcompile.api.sampling import open_array, plain_photos
from qcompile.data import Preprocess, load_data
from qcompile.errors import QCompileError, describe
from qcompile.models import MODELS
from qcompile.training.initial import Initial, read_initial
from qcompile.training.networks import adapted_weights, make_model
from qcompile.training.recipe import Recipe

log = logging.getLogger(__name__)

TIMM = "timm/"
UNLIKELY_CLASS_COUNT = 97
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Trained:
    """A frozen model and, if it came from PyTorch, what `train` needs to make it again."""

    graph: ir.Graph
    spec: str | None = None
    state: dict[str, Tensor] = field(default_factory=dict)


def open_trained(
    source: str, init: str | None, shape: Shape | None, data: str, outputs: list[str] | None
) -> Trained:
    """`shape` is one sample's, if the user gave it. Otherwise `data` may have to tell it.

    `outputs` names the tensors of an ONNX file to compute.
    """
    path = Path(source).expanduser()
    is_run = Run(path).exists() or (path / "graph.json").is_file()
    if (is_run or path.suffix.lower() == ".onnx") and init:
        raise QCompileError(f"{source} has its own weights, so it takes no --init")
    if path.suffix.lower() == ".onnx":
        return Trained(import_onnx(path, shape, outputs))
    if outputs:
        raise QCompileError("--output names tensors of an ONNX file, which this model is not")
    if is_run:
        return _from_run(Run(path), shape)
    if path.is_file():
        raise QCompileError(f"{source} is no run or ONNX file; give weights as MODEL --init FILE")
    if source.startswith(TIMM):
        return _from_timm(source.removeprefix(TIMM), init, shape)
    if len(path.parts) > 1 and ":" not in source:
        raise QCompileError(f"there is no run or ONNX file at {source}")
    return _from_spec(source, read_initial(init) if init else None, shape, data)


def _from_run(run: Run, shape: Shape | None) -> Trained:
    graph = run.graph()
    if not run.exists():
        raise QCompileError(f"{run.folder} is a build; give the run that it came from")
    if shape and graph.input_shapes != (shape,):
        raise QCompileError(f"{run.folder} takes samples of shape {graph.input_shapes[0]} only")
    recipe = run.record()["recipe"]
    if recipe.get("method") == ["float"] and not recipe["passes"] and run.weights_file.exists():
        return Trained(graph, recipe["model"], load_file(run.weights_file))
    return Trained(graph)


def _from_timm(name: str, init: str | None, shape: Shape | None) -> Trained:
    try:
        import timm
    except Exception as error:  # torchvision raises RuntimeError beside the wrong torch
        raise QCompileError(
            f"{TIMM}{name} needs timm (pip install timm), which gives {describe(error)}. "
            f"For a ResNet, try: qcompile quantize resnet18 --init {TIMM}resnet18.a1_in1k"
        ) from error
    initial = read_initial(init) if init else None
    try:
        model = timm.create_model(name, pretrained=not initial)
        if initial:
            head = initial.tensors.get(f"{model.pretrained_cfg['classifier']}.weight")
            model = model if head is None else timm.create_model(name, num_classes=len(head))
    except Exception as error:
        raise QCompileError(f"timm cannot make {name}: {describe(error)}") from error
    config = model.pretrained_cfg
    preprocess = Preprocess(tuple(config["mean"]), tuple(config["std"]), config["crop_pct"])
    spec = f"timm:create_model:model_name={name},num_classes={model.num_classes}"
    if initial:
        _load_whole(model, initial)
    metadata = {"preprocess": asdict(preprocess)}
    return _frozen(model, spec, shape or tuple(config["input_size"]), metadata)


def _from_spec(spec: str, initial: Initial | None, shape: Shape | None, data: str) -> Trained:
    recipe = Recipe.of({"model": spec})
    shape = shape or (initial and initial.shape) or _shape_of(data)
    classes = initial.classes if initial else ()
    torch.manual_seed(0)
    if initial is None:
        if spec.partition(":")[0] in MODELS:
            log.warning("%s has random weights; give trained ones with --init", spec)
        return _frozen(make_model(recipe, shape, _class_count_of(data)), spec, shape, {})
    model = make_model(recipe, shape, len(classes) or _class_count_in(initial, recipe, shape))
    _load_whole(model, initial)
    known = {"preprocess": initial.preprocess and asdict(initial.preprocess), "classes": [*classes]}
    return _frozen(model, spec, shape, {key: value for key, value in known.items() if value})


def _load_whole(model: nn.Module, initial: Initial) -> None:
    """No training follows, so a layer that kept its random weights would ruin the model."""
    initial = replace(initial, tensors=adapted_weights(model, initial))
    loaded = initial.load_into(model)
    initial.report(model, loaded)
    missing = [k for k in model.state_dict() if k not in loaded and "num_batches_tracked" not in k]
    if missing:
        raise QCompileError(f"{initial.source} has no weights that fit {missing[0]}")


def _frozen(model: nn.Module, spec: str, shape: Shape, metadata: dict[str, Any]) -> Trained:
    net = prepare(model.eval(), torch.randn(2, *shape), "float")
    graph = freeze(net)
    graph = replace(graph, metadata={**graph.metadata, **metadata})
    return Trained(graph, spec, dict(model.state_dict()))


def _shape_of(data: str) -> Shape:
    if data.lower().endswith(".npy"):
        return open_array(Path(data).expanduser()).shape[1:]
    if plain_photos(data):
        raise QCompileError("give the size that the model takes, such as --input-shape 3x224x224")
    return load_data(data).train.shape


def _class_count_of(data: str) -> int | None:
    is_labelled = not (data.lower().endswith(".npy") or plain_photos(data))
    return len(load_data(data).classes) if is_labelled else None


def _class_count_in(initial: Initial, recipe: Recipe, shape: Shape) -> int:
    """Found from a tensor whose size follows the number of classes."""
    probe = make_model(recipe, shape, UNLIKELY_CLASS_COUNT)
    given = adapted_weights(probe, initial)
    for key, own in probe.state_dict().items():
        if key in given and own.dim() and len(own) % UNLIKELY_CLASS_COUNT == 0:
            return max(1, len(given[key]) * UNLIKELY_CLASS_COUNT // len(own))
    return UNLIKELY_CLASS_COUNT  # the model does not use it
