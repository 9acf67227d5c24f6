"""From users' files to a model's inputs, and from its outputs to words and files."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qcompile.common.files import staged
from qcompile.data import Preprocess
from qcompile.data.images import read_image
from qcompile.errors import QCompileError
from qcompile.ir import Array
from qcompile.tasks.detection.photos import draw_boxes, find_in_photo

CLASSES_SHOWN = 3


def read_inputs(
    paths: Sequence[Path], shapes: Sequence[tuple[int, ...]], metadata: Mapping[str, Any]
) -> tuple[list[str], list[Array]]:
    """A label for each sample, and a batch for each input. Inputs take the files in turn."""
    if len(paths) % len(shapes):
        raise QCompileError(f"the model has {len(shapes)} inputs; give a file for each")
    batches = [_read(path, shapes[n % len(shapes)], metadata) for n, path in enumerate(paths)]
    labels = [
        f"{path}[{index}]" if len(batch) > 1 else str(path)
        for path, batch in list(zip(paths, batches, strict=True))[:: len(shapes)]
        for index in range(len(batch))
    ]
    return labels, [np.concatenate(batches[n :: len(shapes)]) for n in range(len(shapes))]


def _read(path: Path, shape: tuple[int, ...], metadata: Mapping[str, Any]) -> Array:
    if path.suffix.lower() != ".npy":
        preprocess = Preprocess.required(metadata)
        return preprocess(read_image(path, shape, preprocess.centre)[None])
    try:
        array = np.load(path).astype(np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise QCompileError(f"cannot read {path}: {error}") from error
    if shape not in (array.shape, array.shape[1:]):
        raise QCompileError(
            f"{path} has shape {array.shape}; the model takes {shape}, or a batch of that"
        )
    return array.reshape(-1, *shape)


def describe(outputs: Sequence[Array], metadata: Mapping[str, Any]) -> str:
    """One sample's likeliest classes, or else the shapes of its outputs."""
    scores = outputs[0].reshape(-1).astype(np.float64)
    if outputs[0].ndim and scores.size != len(outputs[0]):
        return ", ".join(f"array of shape {output.shape}" for output in outputs)
    if scores.size == 1:
        return f"{scores[0]:.6g}"
    shares = scores
    if scores.min() < 0 or abs(scores.sum() - 1) > 1e-4:  # not yet through a softmax
        shares = np.exp(scores - scores.max())
        shares /= shares.sum()
    names = dict(enumerate(metadata.get("classes", ())))
    best = np.argsort(-scores, kind="stable")[:CLASSES_SHOWN]
    return ", ".join(f"{names.get(index, index)} ({shares[index]:.1%})" for index in best)


def detect(
    module: Any,
    metadata: Mapping[str, Any],
    photos: Sequence[Path],
    least_score: float,
    out: Path | None,
    drawing: Path | None,
) -> Iterator[str]:
    """A line for each box. Those of one photo may also be saved as an array, or drawn."""
    if photos[1:] and (out or drawing):
        raise QCompileError("--out and --draw take a detector's boxes for one photo at a time")
    names = metadata.get("classes") or list(map(str, range(metadata["detector"]["classes"])))
    for photo in photos:
        boxes = find_in_photo(module, module.input_shapes[0], metadata, photo, least_score)
        if out:
            save_outputs([boxes], out, photos)
        if drawing:
            draw_boxes(photo, boxes, names, drawing)
        for *corners, label, score in boxes.tolist():
            yield f"{photo}: {names[int(label)]} ({score:.1%}) at " + " ".join(
                f"{x:.0f}" for x in corners
            )
        if not len(boxes):
            yield f"{photo}: nothing found"


def save_outputs(outputs: Sequence[Array], path: Path, inputs: Sequence[Path]) -> None:
    if any(path.resolve() == source.resolve() for source in inputs):
        raise QCompileError(f"{path} is also an input; choose another --out")
    if len(outputs) > 1 and path.suffix != ".npz":
        raise QCompileError(f"the model has {len(outputs)} outputs; save them with --out FILE.npz")
    with staged(path) as draft, draft.open("wb") as file:
        np.savez(file, *outputs) if path.suffix == ".npz" else np.save(file, outputs[0])
