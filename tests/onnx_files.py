"""Small ONNX files for tests, written in ONNX's own text format."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import qcompile
from support import assert_agree

DOMAINS = ("qonnx.custom_op.general", "com.microsoft")


def onnx_file(inputs, body, opset=13, outputs="y", **constants):
    """For example `onnx_file("float[N, 4] x", "y = Add(x, c)", c=1.0)`."""
    imports = ", ".join([f'"": {opset}', *(f'"{name}": 1' for name in DOMAINS if name in body)])
    text = f"<ir_version: 10, opset_import: [{imports}]> graph ({inputs}) => ({outputs}) {{{body}}}"
    model = onnx.parser.parse_model(text)
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, "model.onnx")
    return "model.onnx"


def runtime_results(path, *inputs):
    """ONNX Runtime's, with each op computed as the file states it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    names = (x.name for x in session.get_inputs())
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_matches_runtime(path, *inputs, tolerance=1e-5, **options):
    graph = qcompile.import_onnx(path, **options)
    assert_agree(graph(*inputs), runtime_results(path, *inputs), tolerance)
    return graph


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
