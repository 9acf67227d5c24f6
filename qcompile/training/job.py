"""`train`: from a recipe to a finished run."""

import logging
import re
from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from qcompile import ir
from qcompile.api.evaluation import predictor
from qcompile.api.freezing import freeze
from qcompile.api.runs import Run
from qcompile.common.files import staged
from qcompile.data import Data, Preprocess
from qcompile.data.splitting import SEED, split_metadata
from qcompile.errors import QCompileError
from qcompile.frontend.torch.network import Network
from qcompile.passes import run_passes
from qcompile.training.batches import Batches
from qcompile.training.continuation import continued
from qcompile.training.initial import read_initial
from qcompile.training.inputs import choose_preprocess, load_training_data
from qcompile.training.matching import in_initial_order
from qcompile.training.memory import choose_batch_size, explaining_exhaustion
from qcompile.training.networks import make_network, recipe_passes
from qcompile.training.ranks import Ranks, join_ranks
from qcompile.training.recipe import Recipe
from qcompile.training.scoring import score_together
from qcompile.training.trainer import Trainer

log = logging.getLogger(__name__)

MAY_CHANGE_ON_RESUME = {"device", "workers", "data", "test", "checkpoint_minutes"}


def train(recipe: Recipe, out: str | Path | None = None, resume: bool = False) -> Run:
    """Train, freeze and save. With `resume`, continue the run at `out` if it has begun."""
    recipe = continued(recipe)
    with join_ranks(recipe.device) as ranks:
        if not ranks.leads:
            logging.getLogger("qcompile").setLevel(logging.ERROR)
        return _train_together(recipe, Path(out) if out else None, resume, ranks)


def _train_together(recipe: Recipe, folder: Path | None, resume: bool, ranks: Ranks) -> Run:
    """A function of its own, since the trainer must be gone before the ranks part."""
    if folder and resume and Run(folder).exists():
        recipe = _checked_against(Run(folder), recipe)
        if "results" in Run(folder).record():
            return Run(folder)
    elif folder:
        Run(folder).check_unused()  # before the slow work; claiming it checks again

    trainer, data, known = _set_up(recipe, ranks)
    ranks.wait()  # the leader writes nothing until every rank has looked at the folder
    with Run.claim(folder, _default_name(recipe), resume) if ranks.leads else nullcontext() as own:
        run = ranks.from_leader(own)
        assert run
        _train(trainer, data, known, run, resume)
        ranks.wait()  # none returns before the leader has written the run
    return run


def _set_up(recipe: Recipe, ranks: Ranks) -> tuple[Trainer, Data, Preprocess | None]:
    """Everything that can be refused before a run's folder is made."""
    initial = read_initial(recipe.init) if recipe.init else None
    data = load_training_data(recipe, initial)
    if initial:
        data = in_initial_order(data, initial, recipe.only_calibrates)
    known = choose_preprocess(recipe, data, initial)
    recipe = recipe.model_copy(update={"batch_size": choose_batch_size(recipe, data.train.shape)})
    torch.manual_seed(recipe.seed)
    with explaining_exhaustion(recipe.batch_size):
        net = make_network(recipe, data.train.shape, data.classes, initial)
        augment = data.augment if recipe.augment is None else recipe.augment
        preprocess = known or Preprocess()
        batches = Batches(data.train, preprocess, augment, recipe.batch_size, recipe.seed, ranks)
        return Trainer(net, recipe, data, batches), data, known


def _train(trainer: Trainer, data: Data, known: Preprocess | None, run: Run, resume: bool) -> None:
    recipe, ranks = trainer.recipe, trainer.ranks
    metadata = {
        "task": trainer.task.name,
        "preprocess": known and asdict(known),
        "classes": list(data.classes),
        **trainer.task.metadata_from(data),
    }
    record = {
        "recipe": recipe.model_dump(),
        "versions": {name: version(name) for name in ("qcompile", "torch", "numpy")},
        "shape": list(data.train.shape),
        "samples": len(data.train),
        **metadata,
    }
    if data.unsplit:
        record["split"] = {"seed": SEED, "test": list(map(str, data.test.paths))}
    if resume and run.exists():
        _check_same_data(run, record)
    if ranks.leads:
        run.write_record(record)
        run.mark_latest()
    log.info(
        "training %s with %s for %d steps", recipe.model, " + ".join(recipe.method), trainer.steps
    )
    with explaining_exhaustion(trainer.batches.size):
        trainer.fit(run)

    graph = run_passes(freeze(trainer.net), recipe_passes(recipe, "lowering"))
    graph = replace(graph, metadata={**graph.metadata, **metadata, **split_metadata(data)})
    if ranks.leads:
        _save_model(run, trainer.net, graph)
    results = _final_scores(graph, trainer, data)
    if ranks.leads:
        run.write_record({**record, "results": results})


def _final_scores(graph: ir.Graph, trainer: Trainer, data: Data) -> dict[str, dict[str, float]]:
    candidates = {"validation": data.validation, "test": data.test if trainer.recipe.test else None}
    splits = {name: split for name, split in candidates.items() if split}
    ranks, preprocess = trainer.ranks, trainer.batches.preprocess
    samples = sum(map(len, splits.values())) // ranks.count
    with predictor(graph, samples, torch.get_num_threads()) as predict:
        return {
            name: score_together(predict, trainer.task, split, preprocess, ranks)
            for name, split in splits.items()
        }


def _checked_against(run: Run, recipe: Recipe) -> Recipe:
    """The recipe to resume with. It takes the run's batch size, unless it has its own."""
    stored = Recipe.of(run.record()["recipe"])
    if "batch_size" not in recipe.model_fields_set:
        recipe = recipe.model_copy(update={"batch_size": stored.batch_size})
    for key, value in recipe.model_dump(exclude=MAY_CHANGE_ON_RESUME).items():
        if (before := getattr(stored, key)) != value:
            raise QCompileError(f"{run.folder} began with {key}={before!r}, not {value!r}")
    return recipe


def _check_same_data(run: Run, record: dict[str, Any]) -> None:
    def traits(described: dict[str, Any]) -> list[Any]:
        preprocess = Preprocess.stored_in(described) or Preprocess()
        statistics = [preprocess.mean, preprocess.std, preprocess.centre]
        return [*(described[key] for key in ("shape", "samples", "classes")), *statistics]

    stored = run.record()
    if traits(stored) != traits(record):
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
