"""Published ONNX files beside ONNX Runtime: agreement on photos, and time in float and in int8.

python benchmarks/onnx_models.py FOLDER_OF_ONNX_FILES FOLDER_OF_PHOTOS
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import peers
from onnx import version_converter
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.qonnx_to_qcdq import QuantToQCDQ
from qonnx.util.cleanup import cleanup_model
from records import cpu_name, update_record
from timing import interleaved

import qcompile
from qcompile.data.images import read_image
from qcompile.frontend.onnx.inputs import fed_inputs, sizes_of
from qcompile.frontend.onnx.reading import opset_of
from qcompile.ir import Array

OPEN_SIDE = 320  # for a file that leaves its height and width open
PHOTOS, PER_CHANNEL_OPSET = 16, 13


def for_onnx_runtime(model: onnx.ModelProto, shape: tuple[int, ...]) -> onnx.ModelProto:
    """The same model as ONNX Runtime runs it fastest: with fixed sizes and constant weights."""
    if is_quantized(model):
        model = cleanup_model(ModelWrapper(model)).transform(QuantToQCDQ()).model
    (image,) = fed_inputs(model.graph)
    for node in model.graph.node:
        node.input[:] = ["x" if name == image.name else name for name in node.input]
    del model.graph.input[:]
    model.graph.input.append(onnx.helper.make_tensor_value_info("x", 1, [1, *shape]))
    added = {name for node in model.graph.node if node.op_type == "Add" for name in node.input}
    for tensor in model.graph.initializer:
        if tensor.name in added and tensor.dims[:-1] == [1]:
            del tensor.dims[0]  # its quantizer fails on a bias of two axes
    del model.graph.value_info[:]
    model.ir_version = max(model.ir_version, 7)
    if opset_of(model) >= PER_CHANNEL_OPSET:
        return model
    return version_converter.convert_version(model, PER_CHANNEL_OPSET)


def is_quantized(model: onnx.ModelProto) -> bool:
    return any("Quant" in node.op_type for node in model.graph.node)


def largest_error(ours: Array | tuple[Array, ...], theirs: list[Array]) -> float:
    """Over all outputs, as a share of the largest value in each, or of 1 if that is more."""
    pairs = zip(ours if isinstance(ours, tuple) else [ours], theirs, strict=True)
    return max(float(np.abs(a - b).max() / max(1, np.abs(b).max())) for a, b in pairs)


def measure(file: Path, photos: list[Path], scratch: Path) -> dict[str, float]:
    model = onnx.load(file)
    shape = tuple(size or OPEN_SIDE for size in sizes_of(fed_inputs(model.graph)[0])[1:])
    x = np.float32([read_image(photo, shape) for photo in photos])
    graph = qcompile.import_onnx(file, shape)
    onnx.save(for_onnx_runtime(model, shape), peer := scratch / "peer.onnx")
    build = qcompile.build(graph, "host", scratch / "build")
    module = qcompile.runtime.load(build, threads=1)
    engines = {"ms": module, "peer_ms": peers.load(peer, 1)}
    if not is_quantized(onnx.load(file)):
        int8 = qcompile.build(qcompile.quantize(graph, x, "8/8"), "host", scratch / "int8")
        peers.write_onnx_int8(peer, x, peer_int8 := scratch / "peer-int8.onnx")
        engines["int8_ms"] = qcompile.runtime.load(int8, threads=1)
        engines["peer_int8_ms"] = peers.load(peer_int8, 1)

    session = peers.onnxruntime.InferenceSession(peer)
    errors = [largest_error(module(one), session.run(None, {"x": one})) for one in x[:, None]]
    times = interleaved({name: partial(run, x[:1]) for name, run in engines.items()})
    return {
        "error": max(errors),
        "library_bytes": sum(library.stat().st_size for library in build.glob("*.so")),
        **{name: timing["min_ms"] for name, timing in times.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", default="*", help="a pattern of the files' names")
    options = parser.parse_args()
    photos = sorted(options.photos.rglob("*.jpg"))[:PHOTOS]
    for file in sorted(options.files.glob(f"{options.only}.onnx")):
        with tempfile.TemporaryDirectory() as scratch:
            figures = measure(file, photos, Path(scratch))
        print(file.stem, figures, flush=True)
        update_record("onnx-models", file.stem, {**figures, "cpu": cpu_name()})


if __name__ == "__main__":
    main()
