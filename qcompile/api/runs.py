"""A training run's folder. Reading one needs no PyTorch."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from qcompile import ir
from qcompile.common.files import staged
from qcompile.errors import QCompileError, check_format
from qcompile.ir.storage import STRUCTURE

FORMAT_VERSION = 1
RUNS = Path("runs")
LATEST = RUNS / "latest"


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def latest(cls) -> "Run":
        if not cls(LATEST).exists():
            raise QCompileError("there is no run here yet; start one with: qcompile train")
        return cls(RUNS / LATEST.readlink() if LATEST.is_symlink() else LATEST)

    @classmethod
    def unused(cls, name: str) -> "Run":
        folders = (RUNS / (f"{name}-{number}" if number > 1 else name) for number in count(1))
        return cls(next(folder for folder in folders if not folder.exists()))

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
        check_format(self.record_file, version, FORMAT_VERSION)
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        with staged(self.record_file) as draft:
            draft.write_text(json.dumps({"version": FORMAT_VERSION, **record}, indent=2) + "\n")

    def graph(self) -> ir.Graph:
        if (self.folder / STRUCTURE).is_file():
            return ir.load(self.folder)
        if self.exists():
            raise QCompileError(
                f"{self.folder} has not finished; continue it with: "
                f"qcompile train --resume --out {self.folder}"
            )
        raise QCompileError(f"there is no run or build at {self.folder}")

    def mark_latest(self) -> None:
        if LATEST.is_symlink() or not LATEST.exists():
            beside = self.folder.resolve().parent == RUNS.resolve()
            target = self.folder.resolve().name if beside else self.folder.resolve()
            with suppress(OSError):  # the working folder may be read-only
                RUNS.mkdir(exist_ok=True)
                LATEST.unlink(missing_ok=True)
                LATEST.symlink_to(target)
