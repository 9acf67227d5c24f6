"""`train`: from a recipe to a finished run."""

import logging
import re
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from qcompile import ir
from qcompile.api.evaluation import score
from qcompile.api.runs import Run
from qcompile.common.files import staged
from qcompile.data import Data, Preprocess, holds_boxes, load_data
from qcompile.errors import QCompileError
from qcompile.frontend.torch.freezer import freeze
from qcompile.frontend.torch.network import Network
from qcompile.passes import run_passes
from qcompile.training.batches import Batches
from qcompile.training.initial import Initial, read_initial
from qcompile.training.networks import make_network, recipe_passes
from qcompile.training.ranks import Ranks, join_ranks
from qcompile.training.recipe import Recipe
from qcompile.training.trainer import Trainer

log = logging.getLogger(__name__)

MAY_CHANGE_ON_RESUME = {"device", "workers", "data", "test", "checkpoint_minutes"}


def train(recipe: Recipe, out: str | Path | None = None, resume: bool = False) -> Run:
    """Train, freeze and save. With `resume`, continue the run at `out` if it has begun."""
    with join_ranks(recipe.device) as ranks:
        if not ranks.leads:
            logging.getLogger("qcompile").setLevel(logging.ERROR)
        run = ranks.leaders(Run(Path(out)) if out else Run.unused(_default_name(recipe)))
        _train(recipe, run, resume, ranks)
        ranks.mean(0)  # none returns before the leader has written the run
    return run


def _train(recipe: Recipe, run: Run, resume: bool, ranks: Ranks) -> None:
    if resume and run.exists():
        _check_same_recipe(run, recipe)
        if "results" in run.record():
            return
    elif run.folder.exists() and (run.folder.is_file() or any(run.folder.iterdir())):
        hint = "add --resume to continue it, or " if run.exists() else ""
        raise QCompileError(f"{run.folder} already exists; {hint}choose another --out")

    initial = read_initial(recipe.init) if recipe.init else None
    data = _load_data(recipe, initial)
    known = _choose_preprocess(recipe, data, initial)
    preprocess = known or Preprocess()
    torch.manual_seed(recipe.seed)
    net = make_network(recipe, data.train.shape, len(data.classes), initial)
    augment = data.augment if recipe.augment is None else recipe.augment
    batches = Batches(data.train, preprocess, augment, recipe.batch_size, recipe.seed, ranks)
    trainer = Trainer(net, recipe, data, batches, run)

    metadata = {"preprocess": known and asdict(known), "classes": list(data.classes)}
    record = {
        "recipe": recipe.model_dump(),
        "versions": {name: version(name) for name in ("qcompile", "torch", "numpy")},
        "shape": list(data.train.shape),
        "samples": len(data.train),
        **metadata,
    }
    if run.exists():
        _check_same_data(run, record)
    ranks.mean(0)  # the leader writes nothing until every rank has looked at the folder
    if ranks.leads:
        run.write_record(record)
        run.mark_latest()
    log.info(
        "training %s with %s for %d steps", recipe.model, " + ".join(recipe.method), trainer.steps
    )
    trainer.fit()

    graph = freeze(net)
    if not ranks.leads:
        return
    graph = run_passes(graph, recipe_passes(recipe, "lowering"))
    graph = replace(graph, metadata={**graph.metadata, **metadata})
    _save_model(run, net, graph)
    splits = {"validation": data.validation, "test": data.test if recipe.test else None}
    results = {
        name: score(graph, split, preprocess, trainer.detector)
        for name, split in splits.items()
        if split
    }
    run.write_record({**record, "results": results})


def _load_data(recipe: Recipe, initial: Initial | None) -> Data:
    shape: tuple[int, ...] | None = None
    centre = None
    if recipe.image_size:
        channels = initial.shape[0] if initial and initial.shape else 0
        shape = (channels, recipe.image_size[0], recipe.image_size[-1])
    elif initial and initial.preprocess and (initial.is_run or not holds_boxes(recipe.data)):
        shape, centre = initial.shape, initial.preprocess.centre
    data = load_data(recipe.data, shape, centre)
    if recipe.image_size and shape and data.train.shape[1:] != shape[1:]:
        raise QCompileError(
            f"image_size resizes image files only; {recipe.data} is {data.train.shape}"
        )
    if recipe.validation:
        data = data.holding_out(recipe.validation)
    if recipe.keep_best and not data.validation:
        raise QCompileError(
            "keep_best needs a validation split; set validation to a share or count"
        )
    return data


def _choose_preprocess(recipe: Recipe, data: Data, initial: Initial | None) -> Preprocess | None:
    """None for floats that were made ready elsewhere, by steps that we cannot know."""
    if not data.is_pixels:
        is_given = recipe.mean or recipe.std
        return Preprocess().with_statistics(recipe.mean, recipe.std) if is_given else None
    inherited = initial.preprocess if initial else None
    if inherited is None or len(inherited.mean) not in (1, data.train.shape[0]):
        inherited = Preprocess.measure(data)
    preprocess = Preprocess(inherited.mean, inherited.std, data.centre, floats_are_ready=True)
    preprocess = preprocess.with_statistics(recipe.mean, recipe.std)
    preprocess.check_suits_pixels()
    return preprocess


def _check_same_recipe(run: Run, recipe: Recipe) -> None:
    stored = Recipe.of(run.record()["recipe"]).model_dump()
    for key, value in recipe.model_dump(exclude=MAY_CHANGE_ON_RESUME).items():
        if stored[key] != value:
            raise QCompileError(f"{run.folder} began with {key}={stored[key]!r}, not {value!r}")


def _check_same_data(run: Run, record: dict[str, Any]) -> None:
    stored = run.record()
    same = all(stored[key] == record[key] for key in ("shape", "samples", "classes"))
    before, now = (Preprocess.stored_in(each) or Preprocess() for each in (stored, record))
    if not same or (before.mean, before.std, before.centre) != (now.mean, now.std, now.centre):
        raise QCompileError(f"{run.folder} began with other data: {stored['recipe']['data']}")


def _save_model(run: Run, net: Network, graph: ir.Graph) -> None:
    # Methods' own state belongs to this run's training; the checkpoint has it.
    state = {k: v for k, v in net.state_dict().items() if not k.startswith("methods.")}
    with staged(run.folder) as draft:
        ir.save(graph, draft)
        tensors = {key: value.cpu().clone().contiguous() for key, value in state.items()}
        (draft / run.weights_file.name).write_bytes(save(tensors))


def _default_name(recipe: Recipe) -> str:
    def short(spec: str) -> str:
        return re.sub(r"[^\w-]+", "-", Path(spec.partition(":")[0]).stem)

    return "-".join(map(short, [recipe.model, *recipe.method]))
