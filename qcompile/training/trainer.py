"""Runs a loop to its end: schedule, validation, checkpoints and interruption."""

import copy
import json
import logging
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from qcompile.data import Data
from qcompile.errors import QCompileError, check_format
from qcompile.evaluation import score
from qcompile.files import staged
from qcompile.frontend.network import Network
from qcompile.ir import Array
from qcompile.quantizers import calibrate
from qcompile.runs import Run
from qcompile.training.batches import Batches
from qcompile.training.loop import Loop
from qcompile.training.networks import load_network
from qcompile.training.optimizers import make_optimizer, set_learning_rate
from qcompile.training.progress import format_metrics, progress_bar
from qcompile.training.recipe import Recipe

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
CALIBRATION_BATCHES = 16
DEFAULT_EPOCHS, DEFAULT_LEAST_STEPS = 8, 400


@dataclass
class History:
    """What a checkpoint must hold besides the network and the optimizer."""

    epochs: list[dict[str, float]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # of the epoch under way
    best_score: float = -1.0
    best_state: dict[str, Any] | None = None


class Trainer(Loop):
    def __init__(
        self, net: Network, recipe: Recipe, data: Data, batches: Batches, run: Run
    ) -> None:
        self.recipe, self.batches, self.run, self.validation = recipe, batches, run, data.validation
        self.device = _choose_device(recipe.device)
        self.history = History()
        net.to(self.device)
        on_gpu = self.device.type == "cuda" and torch.cuda.is_bf16_supported()
        mixed = recipe.precision == "bfloat16" or (recipe.precision == "auto" and on_gpu)
        super().__init__(
            net,
            make_optimizer(net, recipe),
            _total_steps(recipe, batches.per_epoch),
            batches.per_epoch,
            autocast=torch.bfloat16 if mixed else None,
        )

    def task_loss(self, outputs: Any, targets: Any) -> Tensor:
        logits = tree_leaves(outputs)[0].flatten(1)
        return functional.cross_entropy(
            logits, targets, label_smoothing=self.recipe.label_smoothing
        )

    def sample(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        return map(self._to_device, self.batches.sample(count, self.step))

    def load_network(self, run: str) -> nn.Module:
        return load_network(run).to(self.device)

    def fit(self) -> None:
        """Train from the run's checkpoint, if it has one, and leave the network ready to freeze."""
        if self.run.checkpoint_file.exists():
            self._restore()
        if not self.steps:
            calibrate(self.net, (inputs for inputs, _ in self.sample(CALIBRATION_BATCHES)))
        remaining = self.batches.stream(range(self.step, self.steps), self.recipe.workers)
        with _deferred_signals() as received, progress_bar(self.step, self.steps) as show:
            for batch in remaining:
                set_learning_rate(self.optimizer, self.recipe, self.step, self.steps)
                self.history.losses.append(self.advance(*self._to_device(batch)))
                show(self.history.losses[-1])
                if self.ends_epoch:
                    self._end_epoch()
                if self.ends_epoch or received:
                    self._save()
                if received:
                    log.info(
                        "saved step %d; continue with --resume --out %s", self.step, self.run.folder
                    )
                    raise KeyboardInterrupt
        if self.history.best_state:
            self.net.load_state_dict(self.history.best_state)
        self.finish()

    @torch.no_grad()
    def predict(self, samples: Array) -> Array:
        outputs = self.net.eval()(self._arrange(torch.from_numpy(samples)))
        return tree_leaves(outputs)[0].cpu().numpy()

    def _end_epoch(self) -> None:
        history = self.history
        loss = sum(history.losses) / len(history.losses)
        row = {"epoch": len(history.epochs) + 1, "step": self.step, "loss": loss, **self.metrics()}
        if self.validation:
            metrics = score(self.predict, self.validation, self.batches.preprocess)
            row |= {f"validation/{key}": value for key, value in metrics.items()}
            if self.recipe.keep_best and metrics["top1"] >= history.best_score:
                history.best_score = metrics["top1"]
                history.best_state = copy.deepcopy(self.net.state_dict())
        history.epochs.append(row)
        history.losses.clear()
        log.info(format_metrics(row))

    def _save(self) -> None:
        checkpoint = {
            "version": CHECKPOINT_VERSION,
            "step": self.step,
            "net": self.net.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": vars(self.history),
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self.device)
            if self.device.type == "cuda"
            else None,
        }
        with staged(self.run.checkpoint_file) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)
        with staged(self.run.metrics_file) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in self.history.epochs))

    def _restore(self) -> None:
        path = self.run.checkpoint_file
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            check_format(path, checkpoint["version"], CHECKPOINT_VERSION)
            self.net.load_state_dict(checkpoint["net"])
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise QCompileError(f"cannot resume from {path}: {error}") from error
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.step, self.history = checkpoint["step"], History(**checkpoint["history"])
        torch.set_rng_state(checkpoint["random"])
        if self.device.type == "cuda" and checkpoint["cuda_random"] is not None:
            torch.cuda.set_rng_state(checkpoint["cuda_random"], self.device)
        log.info("resuming at step %d of %d", self.step, self.steps)

    def _to_device(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return self._arrange(batch[0]), batch[1].to(self.device)

    def _arrange(self, inputs: Tensor) -> Tensor:
        layout = torch.channels_last if inputs.dim() == 4 else torch.preserve_format
        return inputs.to(self.device, memory_format=layout, copy=True)


def _total_steps(recipe: Recipe, per_epoch: int) -> int:
    if recipe.steps is not None:
        return recipe.steps
    default = max(DEFAULT_EPOCHS, -(-DEFAULT_LEAST_STEPS // per_epoch))
    return (default if recipe.epochs is None else recipe.epochs) * per_epoch


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise QCompileError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None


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
