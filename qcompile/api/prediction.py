"""`run`: from users' files to a model's inputs, and from its outputs to words and files."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qcompile.api.evaluation import as_tuple
from qcompile.common.parallel import map_ahead
from qcompile.data import Preprocess
from qcompile.data.images import read_image
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.tasks import Task
from qcompile.tasks.base import Request
from qcompile.tasks.results import ARRAY_SUFFIXES, PICTURE_SUFFIXES, check_replaceable, save_arrays

VALUES_PER_CALL = 1_000_000  # enough that starting an emulator for each call costs little


@dataclass(frozen=True)
class _Samples:
    """What one file for each of the model's inputs holds."""

    path: Path  # the first input's
    batches: list[Array]


def run_files(
    predict: Callable[..., Any],
    task: Task,
    paths: Sequence[Path],
    out: Path | None = None,
    drawing: Path | None = None,
    least_score: float = 0.5,
) -> Iterator[str]:
    """The lines to print for each sample. The model's inputs take the files in turn.

    `out` gets the task's result for each photo if the task has one of that kind, and otherwise the
    raw outputs. With several photos, a result for each needs a folder, and so does `drawing`.
    """
    inputs = len(task.model.input_shapes)
    if len(paths) % inputs:
        raise QCompileError(f"the model has {inputs} inputs; give a file for each")
    are_photos = inputs == 1 and not any(map(_is_array, paths))
    if drawing and not (are_photos and task.can_draw):
        raise QCompileError("--draw needs a photo, and a model that finds boxes or masks")
    suffixes = task.result_suffixes if are_photos else ()
    is_for_each = out and suffixes and (_is_folder(out) or out.suffix.lower() in suffixes)
    results = _file_for_each(paths, out if is_for_each else None, suffixes, "--out")
    drawings = _file_for_each(paths, drawing, PICTURE_SUFFIXES, "--draw")
    raw_file = None if is_for_each else out
    if raw_file:
        _check_holds_outputs(raw_file, task, suffixes)
    _check_nothing_is_lost([raw_file, *results.values(), *drawings.values()], paths, task)

    kept = []
    for path, outputs in _predictions(predict, task, paths):
        kept += [outputs] if raw_file else []
        samples = list(zip(*outputs, strict=True))
        if are_photos:
            preprocess = Preprocess.required(task.model.metadata)
            request = Request(path, preprocess, least_score, results.get(path), drawings.get(path))
            yield from (f"{path}: {line}" for line in task.report(samples[0], request))
            continue
        for index, sample in enumerate(samples):
            yield f"{path}{f'[{index}]' if samples[1:] else ''}: {task.describe(sample)}"
    if raw_file:
        save_arrays([np.concatenate(parts) for parts in zip(*kept, strict=True)], raw_file)


def _predictions(
    predict: Callable[..., Any], task: Task, paths: Sequence[Path]
) -> Iterator[tuple[Path, list[Array]]]:
    """The outputs for each file. Only a few files are in memory at a time."""
    inputs = len(task.model.input_shapes)
    groups = [paths[start : start + inputs] for start in range(0, len(paths), inputs)]
    waiting: list[_Samples] = []
    values = 0
    for count, samples in enumerate(map_ahead(lambda group: _read(group, task), groups), 1):
        waiting.append(samples)
        values += samples.batches[0].size
        if values < VALUES_PER_CALL and count < len(groups):
            continue
        joined = map(np.concatenate, zip(*(each.batches for each in waiting), strict=True))
        outputs, start = as_tuple(predict(*joined)), 0
        for each in waiting:
            end = start + len(each.batches[0])
            yield each.path, [output[start:end] for output in outputs]
            start = end
        waiting, values = [], 0


def _read(paths: Sequence[Path], task: Task) -> _Samples:
    batches = []
    for path, shape in zip(paths, task.model.input_shapes, strict=True):
        if _is_array(path):
            batches.append(_read_array(path, shape))
            continue
        preprocess = Preprocess.required(task.model.metadata)
        if len(paths) == 1:
            batches.append(task.read_photo(path, preprocess)[None])
        else:
            pixels = read_image(path, shape, preprocess.centre, None, preprocess.white_level)
            batches.append(preprocess(pixels[None]))
    if len(set(map(len, batches))) > 1:
        raise QCompileError(f"{' and '.join(map(str, paths))} hold different numbers of samples")
    return _Samples(paths[0], batches)


def _read_array(path: Path, shape: tuple[int, ...]) -> Array:
    try:
        array = np.load(path)
        floats = array.astype(np.float32, copy=False)
    except (OSError, ValueError, EOFError) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error
    if shape not in (array.shape, array.shape[1:]):
        raise QCompileError(
            f"{path} has shape {array.shape}; the model takes {shape}, or a batch of that"
        )
    if array.dtype == np.uint8 and len(shape) == 3:
        raise QCompileError(
            f"{path} holds bytes, like raw pixels; give an image, or floats ready for the model"
        )
    return floats.reshape(-1, *shape)


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _is_folder(path: Path) -> bool:
    return path.is_dir() or not (path.suffix or path.exists())


def _file_for_each(
    photos: Sequence[Path], destination: Path | None, suffixes: Sequence[str], flag: str
) -> dict[Path, Path]:
    if destination is None:
        return {}
    if _is_folder(destination):
        return {photo: destination / f"{photo.stem}{suffixes[0]}" for photo in photos}
    if destination.suffix.lower() not in suffixes:
        raise QCompileError(f"{flag} {destination}: end its name in one of {', '.join(suffixes)}")
    if photos[1:]:
        raise QCompileError(f"{flag} writes a file for each photo; for several, give it a folder")
    return {photos[0]: destination}


def _check_holds_outputs(path: Path, task: Task, other_suffixes: Sequence[str]) -> None:
    count = len(task.model.output_shapes)
    if count > 1 and path.suffix.lower() != ".npz":
        raise QCompileError(f"the model has {count} outputs; save them with --out FILE.npz")
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        suffixes = ", ".join(dict.fromkeys([*other_suffixes, *ARRAY_SUFFIXES]))
        raise QCompileError(f"--out {path}: end its name in one of {suffixes}")


def _check_nothing_is_lost(
    written: Sequence[Path | None], inputs: Sequence[Path], task: Task
) -> None:
    if not (files := [path for path in written if path]):
        return
    sources, counts = {path.resolve() for path in inputs}, Counter(map(Path.resolve, files))
    for path in files:
        if path.resolve() in sources:
            raise QCompileError(f"{path} is also an input; choose another name")
        if counts[path.resolve()] > 1:
            raise QCompileError(f"two results would both be written to {path}")
        check_replaceable(path, task.model.input_shapes)
