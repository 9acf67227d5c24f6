"""Runs a loop to its end: schedule, validation, checkpoints and interruption."""

import copy
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qcompile.api.evaluation import score
from qcompile.api.runs import Run
from qcompile.data import Data
from qcompile.errors import QCompileError
from qcompile.frontend.torch.freezer import freeze
from qcompile.frontend.torch.network import Network
from qcompile.ir import Array
from qcompile.quantizers import calibrate
from qcompile.tasks.detection import Detector
from qcompile.training.batches import Batches
from qcompile.training.checkpoints import load_checkpoint, save_checkpoint
from qcompile.training.history import History
from qcompile.training.layout import image_layout
from qcompile.training.loop import Loop
from qcompile.training.networks import load_network
from qcompile.training.optimizers import make_optimizer, set_learning_rate
from qcompile.training.progress import Display, LiveDisplay
from qcompile.training.recipe import Recipe
from qcompile.training.tasks import choose_loss

log = logging.getLogger(__name__)

CALIBRATION_BATCHES = 16
DEFAULT_EPOCHS, DEFAULT_LEAST_STEPS = 8, 400


class Trainer(Loop):
    def __init__(
        self, net: Network, recipe: Recipe, data: Data, batches: Batches, run: Run
    ) -> None:
        self.recipe, self.batches, self.run, self.validation = recipe, batches, run, data.validation
        self.device, self.history = batches.ranks.device, History()
        graph, self.layout = freeze(net), image_layout(net)
        self.detector = Detector.stored_in(graph.metadata)
        net.to(self.device)
        on_gpu = self.device.type == "cuda" and torch.cuda.is_bf16_supported()
        mixed = recipe.precision == "bfloat16" or (recipe.precision == "auto" and on_gpu)
        super().__init__(
            net,
            make_optimizer(net, recipe),
            _total_steps(recipe, batches.per_epoch),
            batches.per_epoch,
            criterion=choose_loss(graph, data, recipe),
            autocast=torch.bfloat16 if mixed else None,
            ranks=batches.ranks,
        )

    def sample(self, count: int) -> Iterator[tuple[Tensor, Any]]:
        return map(self._to_device, self.batches.sample(count, self.step))

    def load_network(self, run: str) -> nn.Module:
        return load_network(run).to(self.device)

    def fit(self) -> None:
        """Train from the run's checkpoint, if it has one, and leave the network ready to freeze."""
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

    def _take_steps(self, display: Display, signals: list[int]) -> None:
        saved_at = time.monotonic()
        for batch in self.batches.stream(range(self.step, self.steps), self.recipe.workers):
            set_learning_rate(self.optimizer, self.recipe, self.step, self.steps)
            self.batches.seed_torch(self.step)
            loss, stopping = self.ranks.mean(self.advance(*self._to_device(batch)), len(signals))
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
    def predict(self, samples: Array) -> tuple[Array, ...]:
        outputs = self.net.eval()(self._arrange(torch.from_numpy(samples)))
        return tuple(output.cpu().numpy() for output in tree_leaves(outputs))

    def _end_epoch(self) -> dict[str, float]:
        self._check_finite()
        history = self.history
        loss = sum(history.losses) / len(history.losses)
        row = {"epoch": len(history.epochs) + 1, "step": self.step, "loss": loss}
        row |= history.sign_flips(self.net) | self.metrics()
        if self.validation:
            metrics = score(self.predict, self.validation, self.batches.preprocess, self.detector)
            row |= {f"validation/{key}": value for key, value in metrics.items()}
            headline = next(iter(metrics.values()))
            if self.recipe.keep_best and headline >= history.best_score:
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


def _total_steps(recipe: Recipe, per_epoch: int) -> int:
    if recipe.steps is not None:
        return recipe.steps
    default = max(DEFAULT_EPOCHS, -(-DEFAULT_LEAST_STEPS // per_epoch))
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
