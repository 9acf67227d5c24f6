"""Shows the time left: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30

Advance = Callable[[float], None]
"""Reports that a further share of one stage is done."""


class Progress:
    """Work is counted in units of one quick pass over the layers."""

    def __init__(self, bar: progress.Progress, expected: float) -> None:
        self.bar, self.done, self.expected = bar, 0.0, expected
        self.task = bar.add_task("", total=expected)
        self.started = self.last_line = time.monotonic()

    def stage(self, name: str, work: float) -> Advance:
        self.expected = max(self.expected, self.done + work)

        def advance(share: float) -> None:
            self.done += share * work
            self._show(name)

        self._show(name)
        return advance

    def _show(self, name: str) -> None:
        now, share = time.monotonic(), min(1.0, self.done / self.expected)
        left = timedelta(seconds=round((now - self.started) * (1 - share) / share)) if share else ""
        text = f"{name}, {left} left" if left else name
        self.bar.update(self.task, completed=self.done, total=self.expected, description=text)
        if self.bar.disable and now - self.last_line > SECONDS_BETWEEN_LINES:
            log.info("%.0f%%  %s", 100 * share, text)
            self.last_line = now


@contextmanager
def showing_progress(expected: float) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), "{task.description}"
    bar = progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    )
    with bar:
        yield Progress(bar, expected)
