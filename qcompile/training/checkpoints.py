"""Checkpoint files, which are replaced whole or not at all."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from qcompile.common.files import staged
from qcompile.errors import QCompileError, check_format

FORMAT_VERSION = 2


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    contents = io.BytesIO()
    torch.save({"version": FORMAT_VERSION, **state}, contents)
    try:
        with staged(path) as draft:
            draft.write_bytes(contents.getbuffer())
    except OSError as error:
        raise QCompileError(
            f"cannot save {path}: {error.strerror}; the last checkpoint is kept for --resume"
        ) from error


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # PyTorch writes checksums, but does not test them
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise QCompileError(f"cannot resume from {path}: it holds more than tensors") from None
    except (zipfile.BadZipFile, RuntimeError, ValueError, EOFError) as error:
        raise QCompileError(f"cannot resume from {path}: it is damaged: {error}") from error
    check_format(path, state.get("version") if isinstance(state, dict) else None, FORMAT_VERSION)
    return state
