"""A training run's folder. Reading one needs no PyTorch."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from qcompile import ir
from qcompile.common.files import SCRATCH_PREFIX, staged
from qcompile.common.locks import locked
from qcompile.common.upgrades import with_version_1_options
from qcompile.errors import QCompileError, check_format
from qcompile.ir.storage import STRUCTURE

FORMAT_VERSION = 2
RUNS = Path("runs")
LATEST = RUNS / "latest"


@dataclass(frozen=True)
class Run:
    """The folder that `train` or `quantize` writes, and the files in it."""

    folder: Path

    @classmethod
    def latest(cls) -> "Run":
        if not cls(LATEST).exists():
            raise QCompileError("there is no run here yet; start one with: qcompile train")
        return cls(RUNS / LATEST.readlink() if LATEST.is_symlink() else LATEST)

    @classmethod
    @contextmanager
    def claim(cls, folder: Path | None, name: str, resume: bool = False) -> Iterator["Run"]:
        """Make a run's folder, and keep other processes out of it until the block ends.

        Without `folder` it is a new one in `runs/`, called after `name`. With `resume`, the folder
        may already hold a run.
        """
        run = cls(folder or _new_folder(name))
        if run.folder.is_file():
            run.check_unused()
        run.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(run.folder, wait=False))
            except BlockingIOError:
                raise QCompileError(
                    f"another process is writing {run.folder}; choose another --out"
                ) from None
            if not (resume and run.exists()):
                run.check_unused()
            yield run

    def check_unused(self) -> None:
        """Refuse a folder that holds anything but the record of a run that saved no step."""
        if not self.folder.exists():
            return
        if self.folder.is_dir():
            entries = {e for e in self.folder.iterdir() if not e.name.startswith(SCRATCH_PREFIX)}
            is_false_start = self.exists() and entries <= {
                self.record_file,
                self.tensorboard_folder,
            }
            if not entries or (is_false_start and "results" not in self.record()):
                return
        hint = "add --resume to continue it, or " if self.exists() else ""
        raise QCompileError(f"{self.folder} already exists; {hint}choose another --out")

    @property
    def record_file(self) -> Path:
        return self.folder / "run.json"

    @property
    def checkpoint_file(self) -> Path:
        return self.folder / "checkpoint.pt"

    @property
    def weights_file(self) -> Path:
        return self.folder / "weights.safetensors"

    @property
    def metrics_file(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def histograms_file(self) -> Path:
        return self.folder / "histograms.jsonl"

    @property
    def tensorboard_folder(self) -> Path:
        return self.folder / "tensorboard"

    def exists(self) -> bool:
        return self.record_file.is_file()

    def record(self) -> dict[str, Any]:
        """The resolved recipe, versions, preprocessing and, once finished, the results."""
        try:
            record: dict[str, Any] = json.loads(self.record_file.read_bytes())
        except (OSError, ValueError) as error:
            raise QCompileError(f"{self.folder} is not a run: {error}") from error
        version = record.get("version") if isinstance(record, dict) else None
        if version == 1:
            return _from_version_1(record)
        check_format(self.record_file, version, FORMAT_VERSION)
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        with staged(self.record_file) as draft:
            draft.write_text(json.dumps({**record, "version": FORMAT_VERSION}, indent=2) + "\n")

    def graph(self) -> ir.Graph:
        """The frozen model."""
        if (self.folder / STRUCTURE).is_file():
            graph = ir.load(self.folder)
            if self.exists() and self.record().get("preprocess", {}) is None:
                return replace(graph, metadata={**graph.metadata, "preprocess": None})
            return graph
        if self.exists():
            raise QCompileError(
                f"{self.folder} has not finished; continue it with: "
                f"qcompile train --resume --out {self.folder}"
            )
        raise QCompileError(f"there is no run or build at {self.folder}")

    def mark_latest(self) -> None:
        """Point `runs/latest` here, unless a real folder has that name."""
        if LATEST.is_symlink() or not LATEST.exists():
            beside = self.folder.resolve().parent == RUNS.resolve()
            target = self.folder.resolve().name if beside else self.folder.resolve()
            with suppress(OSError):  # the working folder may be read-only
                RUNS.mkdir(exist_ok=True)
                LATEST.unlink(missing_ok=True)
                LATEST.symlink_to(target)


def _new_folder(name: str) -> Path:
    """Making a folder fails if it exists, so two processes never get the same one."""
    RUNS.mkdir(exist_ok=True)
    folders = (RUNS / (f"{name}-{number}" if number > 1 else name) for number in count(1))
    while True:
        with suppress(FileExistsError):
            (folder := next(folders)).mkdir()
            return folder


def _from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored a mean of 0 and a deviation of 1 where it did not know them."""
    recipe, stored = record["recipe"], record["preprocess"]
    record = {**record, "recipe": {**recipe, "method": with_version_1_options(recipe["method"])}}
    is_given = recipe["mean"] or recipe["std"]
    if not is_given and (stored["mean"], stored["std"]) == ([0], [1]):
        return {**record, "preprocess": None}
    return record
