"""Shows progress: a bar on a terminal and plain lines elsewhere, and curves in TensorBoard."""

import logging
import time
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from torch.utils.tensorboard import SummaryWriter

from qcompile.api.runs import Run

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 60


class Display:
    """Shows nothing. Every rank but the first has one of these."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        pass

    def show_step(self, step: int, loss: float) -> None:
        pass

    def show_epoch(self, row: dict[str, float]) -> None:
        pass


class LiveDisplay(Display):
    """Shows a run that has taken `done` of its `total` steps."""

    def __init__(self, run: Run, done: int, total: int) -> None:
        self.done, self.total = done, total
        self.started = self.last_line = time.monotonic()
        console = Console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
        self.bar = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self.task = self.bar.add_task("", completed=done, total=total)
        # A resumed run repeats the steps since its checkpoint, so their old points are dropped.
        self.curves = SummaryWriter(str(run.tensorboard_folder), purge_step=done + 1)

    def __enter__(self) -> Self:
        self.bar.__enter__()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.bar.__exit__(None, None, None)
        self.curves.close()

    def show_step(self, step: int, loss: float) -> None:
        self.bar.update(self.task, completed=step, description=f"loss {loss:.4f}")
        now = time.monotonic()
        if self.bar.disable and now - self.last_line > SECONDS_BETWEEN_LINES:
            left = timedelta(
                seconds=round((now - self.started) / (step - self.done) * (self.total - step))
            )
            log.info("step %d of %d  loss %.4g  %s left", step, self.total, loss, left)
            self.last_line = now

    def show_epoch(self, row: dict[str, float]) -> None:
        log.info(
            "  ".join(f"{k} {v}" if isinstance(v, int) else f"{k} {v:.4g}" for k, v in row.items())
        )
        self.last_line = time.monotonic()
        for key in row.keys() - {"step"}:
            self.curves.add_scalar(key, row[key], row["step"])
        self.curves.flush()
