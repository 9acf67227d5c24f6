"""Runs a loop to its end: schedule, validation, checkpoints and interruption."""

import copy
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.api.runs import Run
from qcompile.common.integers import ceil_div
from qcompile.data import Data
from qcompile.errors import QCompileError
from qcompile.frontend.torch.freezer import to_graph
from qcompile.frontend.torch.nested import leaves
from qcompile.frontend.torch.network import Network
from qcompile.frontend.torch.precision import full_precision
from qcompile.ir import Array
from qcompile.quantizers import calibrate
from qcompile.tasks import ModelInfo, Task, task_for
from qcompile.training.batch_norm import refresh_batch_norm
from qcompile.training.batches import Batches
from qcompile.training.checkpoints import load_checkpoint, save_checkpoint
from qcompile.training.devices import autocast_type
from qcompile.training.history import History
from qcompile.training.layout import image_layout
from qcompile.training.loop import Loop
from qcompile.training.memory import watching_memory
from qcompile.training.networks import load_network
from qcompile.training.optimizers import make_optimizer, set_learning_rate
from qcompile.training.progress import Display, LiveDisplay
from qcompile.training.recipe import Recipe
from qcompile.training.scoring import score_together
from qcompile.training.upgrades import upgraded_checkpoint

log = logging.getLogger(__name__)

CALIBRATION_BATCHES = 16
DEFAULT_EPOCHS, DEFAULT_LEAST_STEPS = 8, 400


class Trainer(Loop):
    """The `Loop` that `qcompile train` runs."""

    def __init__(self, net: Network, recipe: Recipe, data: Data, batches: Batches) -> None:
        self.recipe, self.batches, self.validation = recipe, batches, data.validation
        self.device, self.history = batches.ranks.device, History()
        self.task, self.layout = _checked_task(net, data), image_layout(net)
        loss = self.task.loss(recipe.label_smoothing)
        net.to(self.device)
        super().__init__(
            net,
            make_optimizer(net, recipe),
            _total_steps(recipe, batches.per_epoch),
            batches.per_epoch,
            criterion=lambda outputs, labels: loss(leaves(outputs), labels),
            autocast=autocast_type(recipe.precision, self.device),
            ranks=batches.ranks,
        )

    def sample(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        return map(self._to_device, self.batches.sample(count, self.step))

    def load_network(self, run: str | None) -> nn.Module:
        if not (run := run or self.recipe.init):
            raise QCompileError("a method needs a trained run: name it, or give one with --init")
        return load_network(run).to(self.device)

    def fit(self, run: Run) -> None:
        """Train from the run's checkpoint, if it has one, and leave the network ready to freeze."""
        self.run = run
        if self.run.checkpoint_file.exists():
            self._restore()
        else:
            self.history.sign_flips(self.net)
        if not self.steps:
            calibrate(self.net, (inputs for inputs, _ in self.sample(CALIBRATION_BATCHES)))
        display = LiveDisplay(self.run, self.step, self.steps) if self.ranks.leads else Display()
        with _deferred_signals() as received, display:
            self._take_steps(display, received)
        if self.history.best_state:
            self.net.load_state_dict(self.history.best_state)
        self.finish()
        if self.validation:
            refresh_batch_norm(self, lambda: next(iter(self._validate().values())))

    def _validate(self) -> dict[str, float]:
        assert self.validation
        preprocess = self.batches.preprocess
        return score_together(self.predict, self.task, self.validation, preprocess, self.ranks)

    def _take_steps(self, display: Display, signals: list[int]) -> None:
        saved_at, first_step = time.monotonic(), self.step
        for batch in self.batches.stream(range(self.step, self.steps), self.recipe.workers):
            set_learning_rate(self.optimizer, self.recipe, self.step, self.stage)
            self.batches.seed_torch(self.step)
            with watching_memory() if self.step == first_step else nullcontext():
                loss = self.advance(*self._to_device(batch))
            loss, stopping = self.ranks.mean(loss, len(signals))
            self.history.losses.append(loss)
            display.show_step(self.step, loss)
            if self.ends_epoch:
                display.show_epoch(self._end_epoch())
            overdue = time.monotonic() - saved_at > 60 * self.recipe.checkpoint_minutes
            if self.ranks.leads and (self.ends_epoch or stopping or overdue):
                self._save()
                saved_at = time.monotonic()
            if stopping:
                log.info(
                    "saved step %d; continue with --resume --out %s", self.step, self.run.folder
                )
                raise KeyboardInterrupt

    @torch.no_grad()
    @full_precision()
    def predict(self, samples: Array) -> tuple[Array, ...]:
        outputs = self.net.eval()(self._arrange(torch.from_numpy(samples)))
        return tuple(output.cpu().numpy() for output in leaves(outputs))

    def _end_epoch(self) -> dict[str, float]:
        self._check_finite()
        history = self.history
        loss = sum(history.losses) / len(history.losses)
        row = {"epoch": len(history.epochs) + 1, "step": self.step, "loss": loss}
        row |= history.sign_flips(self.net) | self.metrics()
        if self.validation:
            metrics = self._validate()
            row |= {f"validation/{key}": value for key, value in metrics.items()}
            headline = next(iter(metrics.values()))
            competes = self.recipe.keep_best and all(m.may_ship(self) for m in self.methods)
            if competes and headline >= history.best_score:
                history.best_score = headline
                history.best_state = copy.deepcopy(self.net.state_dict())
        history.epochs.append(row)
        history.add_histograms(self.net)
        history.losses.clear()
        return row

    def _check_finite(self) -> None:
        """A step with a finite loss can still ruin the weights, which must then not be saved."""
        for name, parameter in self.net.named_parameters():
            if not parameter.isfinite().all():
                raise QCompileError(f"{name} is not finite after step {self.step}; try a lower lr")

    def _save(self) -> None:
        self._check_finite()
        state = {
            "step": self.step,  # which settles the schedule, the data order and every random draw
            "net": self.net.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": vars(self.history),
        }
        save_checkpoint(state, self.run.checkpoint_file)
        self.history.write(self.run)

    def _restore(self) -> None:
        path = self.run.checkpoint_file
        state = load_checkpoint(path)
        try:
            if state["version"] == 1:
                state = upgraded_checkpoint(state, self.net.state_dict())
            self.net.load_state_dict(state["net"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.step, self.history = state["step"], History(**state["history"])
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise QCompileError(f"{path} does not belong to this run: {error}") from error
        log.info("resuming at step %d of %d", self.step, self.steps)

    def _to_device(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return self._arrange(batch[0]), batch[1].to(self.device)

    def _arrange(self, inputs: Tensor) -> Tensor:
        layout = self.layout if inputs.dim() == 4 else torch.preserve_format
        return inputs.to(self.device, memory_format=layout, copy=True)


def _checked_task(net: Network, data: Data) -> Task:
    """Freezing here also refuses a model that cannot be compiled, before any training."""
    model = ModelInfo.of(to_graph(net))
    task = task_for(model, data)
    if len(data.classes) < task.least_classes:
        raise QCompileError(f"the data has only the class {data.classes[0]}; training needs two")
    if task.class_count < len(data.classes):
        raise QCompileError(
            f"the model gives {task.class_count} scores, "
            f"but the data has {len(data.classes)} classes"
        )
    return task_for(replace(model, metadata={**model.metadata, **task.metadata_from(data)}), data)


def _total_steps(recipe: Recipe, per_epoch: int) -> int:
    if recipe.steps is not None:
        return recipe.steps
    default = max(DEFAULT_EPOCHS, ceil_div(DEFAULT_LEAST_STEPS, per_epoch))
    return (default if recipe.epochs is None else recipe.epochs) * per_epoch


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the step under way can finish and be saved."""
    received: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
