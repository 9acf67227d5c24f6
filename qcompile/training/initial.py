"""Starting weights: a run, a state-dict file, or a Hugging Face name."""

import json
import logging
import pickle
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from qcompile.api.runs import Run
from qcompile.data import Preprocess
from qcompile.errors import QCompileError
from qcompile.training.upgrades import upgraded_layers

log = logging.getLogger(__name__)

MOST_LISTED = 8


@dataclass(frozen=True)
class Initial:
    """Starting weights, and what is known of how they were trained."""

    source: str
    tensors: dict[str, Tensor]
    preprocess: Preprocess | None = None
    shape: tuple[int, ...] | None = None
    classes: tuple[str, ...] = ()

    @property
    def is_run(self) -> bool:
        return Path(self.source).expanduser().is_dir()

    def load_into(self, module: nn.Module) -> set[str]:
        """Copy the tensors whose names and shapes match, and return their names."""
        own = module.state_dict()
        matching = {k: v for k, v in self.tensors.items() if k in own and own[k].shape == v.shape}
        module.load_state_dict(matching, strict=False)
        return set(matching)

    def report(self, model: nn.Module, loaded: set[str]) -> None:
        """Name the keys that did not match; refuse if none did."""
        own = {k: v for k, v in model.state_dict().items() if "num_batches_tracked" not in k}
        resized = [key for key in own if key in self.tensors and key not in loaded]
        problems = {
            "of another shape": [
                f"{key} {tuple(self.tensors[key].shape)} for {tuple(own[key].shape)}"
                for key in resized
            ],
            "missing from it": [key for key in own if key not in self.tensors],
            "not in the model": [k for k in self.tensors if k not in loaded and k not in resized],
        }
        lines = [f"  {kind}: {_listed(keys, loaded)}" for kind, keys in problems.items() if keys]
        if not loaded & own.keys():
            raise QCompileError("\n".join([f"no weights of {self.source} fit the model", *lines]))
        if lines:
            log.warning("\n".join([f"some keys of {self.source} were not loaded", *lines]))


def _listed(keys: list[str], loaded: set[str]) -> str:
    """The keys as text, with `module.*` for a large module of which nothing was loaded."""
    counts = Counter(key.partition(".")[0] for key in keys)
    partly_loaded = {key.partition(".")[0] for key in loaded}
    whole = {top for top, count in counts.items() if count > MOST_LISTED} - partly_loaded
    names = (f"{top}.*" if (top := key.partition(".")[0]) in whole else key for key in keys)
    return ", ".join(dict.fromkeys(names))


def read_initial(source: str) -> Initial:
    """Read what `--init` names."""
    path = Path(source).expanduser()
    if path.is_dir():
        run = Run(path)
        record = run.record()
        tensors = upgraded_layers(_read_tensors(run.weights_file))
        shape, classes = tuple(record["shape"]), tuple(record["classes"])
        return Initial(source, tensors, Preprocess.stored_in(record), shape, classes)
    names_file = path.suffix in (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
    if path.is_file() or names_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        return Initial(source, _read_tensors(path))
    if path.parent.is_dir():  # a mistyped local path should not be sent to a server
        raise QCompileError(f"there is no run or weights file at {source}")
    return _from_hub(source)


def _from_hub(name: str) -> Initial:
    from huggingface_hub import hf_hub_download

    try:
        weights = hf_hub_download(name, "model.safetensors")
        config = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise QCompileError(
            f"{name} is not a file, a run or a Hugging Face model: {reason}"
        ) from error
    tensors, trained = _read_tensors(Path(weights)), config.get("pretrained_cfg")
    if not trained:
        return Initial(name, tensors)
    preprocess = Preprocess(tuple(trained["mean"]), tuple(trained["std"]), trained["crop_pct"])
    return Initial(name, tensors, preprocess, tuple(trained["input_size"]))


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            state: Any = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise QCompileError(f"{path} is not a state dict; save model.state_dict()") from None
    except (OSError, RuntimeError, EOFError, LookupError, SafetensorError) as error:
        raise QCompileError(f"cannot read weights from {path}: {error}") from error
    for key in ("state_dict", "model_state_dict", "model", "net"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not isinstance(state, dict):
        raise QCompileError(f"{path} is not a state dict; save model.state_dict()")
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    for wrapper in ("module.", "_orig_mod."):  # left by DataParallel and torch.compile
        if all(key.startswith(wrapper) for key in tensors):
            tensors = {key.removeprefix(wrapper): value for key, value in tensors.items()}
    return tensors
