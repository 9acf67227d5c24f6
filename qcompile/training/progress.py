"""Progress on standard error: a bar on a terminal, and a line for each epoch anywhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def progress_bar(done: int, total: int) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each step's loss."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", completed=done, total=total)
        yield lambda loss: bar.update(task, advance=1, description=f"loss {loss:.4f}")


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{key} {value}" if isinstance(value, int) else f"{key} {value:.4g}"
        for key, value in metrics.items()
    )
