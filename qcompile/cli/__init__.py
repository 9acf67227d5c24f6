"""The command line. Commands import what they need, so that --help loads neither torch nor TVM."""

import io
import logging
import sys
import warnings
from collections.abc import Sequence

import typer

from qcompile.cli import compiling, listing, quantizing, running, training
from qcompile.errors import QCompileError
from qcompile.runtime import ModuleError

app = typer.Typer(
    help="From a PyTorch CNN to a tiny, fast low-bit program for x86 and ARM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    quantizing.quantize,
    training.train,
    compiling.build,
    running.run,
    running.eval,
    compiling.inspect,
    running.verify,
    running.bench,
    compiling.export,
    training.report,
    listing.methods,
    listing.passes,
):
    app.command()(_command)


class _StandardError(logging.Handler):
    """Looks the stream up for each message, since a progress bar swaps it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may not suit the terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("qcompile")
    log.handlers, log.propagate = [_StandardError()], False
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, _, file, line, *rest: log.warning(
                "%s (%s:%d)", text, file, line
            )
            app(arguments, prog_name="qcompile")
    except (QCompileError, ModuleError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
