"""From a file to an ONNX model with all its data, in an opset that the converters know."""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, inliner, version_converter

from qcompile.errors import QCompileError
from qcompile.frontend.onnx.call import STANDARD_DOMAINS
from qcompile.frontend.torch.value import supported
from qcompile.ir.verifier import MOST_NODES

OLDEST_OPSET = 9
"""Older files go through ONNX's version converter."""

_CONVERT = "convert it to ONNX first"
_FROM_TENSORFLOW = "convert it to ONNX with tf2onnx"
_FROM_PYTORCH = "give its model to qcompile.prepare, or export it with torch.onnx.export"
_OTHER_FORMATS = {
    rb"....TFL3": f"a TensorFlow Lite model; {_FROM_TENSORFLOW}",
    rb"\x89HDF": f"an HDF5 file, as Keras saves; {_FROM_TENSORFLOW}",
    rb"PK\x03\x04.*?data\.pkl|\x80[\x02-\x05]": f"a PyTorch file or a pickle; {_FROM_PYTORCH}",
    rb"....\0\0\0\0\{": f"a safetensors file, which holds only weights; {_FROM_PYTORCH}",
    rb"PK\x03\x04|\x1f\x8b": "an archive; unpack it",
    rb"....ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb"....ET\d\d": f"an ExecuTorch program; {_FROM_PYTORCH}",
    rb"GGUF": f"a GGUF model; {_CONVERT}",
    rb"7767517": f"an ncnn model; {_CONVERT}",
    rb"<\?xml.*?<net ": f"an OpenVINO model; {_CONVERT}",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"(?i:\s*<(!doctype )?html)": "a web page; download the raw file",
}
_OTHER_SUFFIXES = {
    ".pb": f"a TensorFlow graph; {_FROM_TENSORFLOW}",
    ".caffemodel": f"a Caffe model; {_CONVERT}",
    ".mlmodel": f"a Core ML model; {_CONVERT}",
    ".pdmodel": "a PaddlePaddle model; convert it to ONNX with paddle2onnx",
}


def read_model(path: Path) -> onnx.ModelProto:
    contents = path.read_bytes()
    try:
        model = onnx.load_model_from_string(contents)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise QCompileError(f"{path} is {_what_else(path, contents[:1024])}")
    supported(len(model.graph.node) <= MOST_NODES, f"a file of over {MOST_NODES:,} nodes")
    _load_external_data(model, path)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    versions = (x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS)
    return next(versions, onnx.defs.onnx_opset_version())


def modernized(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its functions inlined, and in `OLDEST_OPSET` or later."""
    opset, newest = opset_of(model), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise QCompileError(f"it uses opset {opset}; upgrade onnx, which knows up to {newest}")
    if model.functions:
        model = inliner.inline_local_functions(model)
    if opset >= OLDEST_OPSET:
        return model
    model.ir_version = max(model.ir_version, 4)  # from which weights need not be listed as inputs
    try:
        return version_converter.convert_version(model, OLDEST_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        reason = str(error).rpartition("failed: ")[2]
        raise QCompileError(f"ONNX cannot convert it from opset {opset}: {reason}") from error


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Those of its subgraphs too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def _what_else(path: Path, start: bytes) -> str:
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            return description
    return _OTHER_SUFFIXES.get(path.suffix.lower(), "cut short, or is not an ONNX file")


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    folder = path.resolve().parent
    attributes = [a for node in all_nodes(model.graph) for a in node.attribute]
    tensors = [*model.graph.initializer, *(t for a in attributes for t in (a.t, *a.g.initializer))]
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        if not (folder / location).resolve().is_relative_to(folder):
            raise QCompileError(
                f"{path} keeps {tensor.name!r} in {location!r}, outside its own folder"
            )
    try:
        onnx.load_external_data_for_model(model, str(folder))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise QCompileError(f"cannot read the external data of {path}: {error}") from error
