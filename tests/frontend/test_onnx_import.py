import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.infer_shapes import InferShapes
from torch import nn

import qcompile
from qcompile import QCompileError
from qcompile.models import resnet20
from support import assert_agree, built, require_target, unsettle

QONNX = "qonnx.custom_op.general"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def floats(*shape):
    return torch.randn(shape).numpy()


def one_node(kind, x, *constants, opset=13, domain="", **attributes):
    """A file with one node. A constant that is None is left out."""
    tensors = [
        numpy_helper.from_array(
            np.asarray(c, np.float32 if isinstance(c, float) else None), f"c{n}"
        )
        for n, c in enumerate(constants)
        if c is not None
    ]
    names = ["" if c is None else f"c{n}" for n, c in enumerate(constants)]
    node = helper.make_node(kind, ["x", *names], ["y"], "the-node", domain=domain, **attributes)
    source, result = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", x.shape), ("y", x.shape if domain else None))
    )
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]
    graph = helper.make_graph([node], "graph", [source], [result], tensors)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "model.onnx")
    return "model.onnx"


def runtime_result(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


IMAGE, FILTERS = (2, 4, 6, 7), floats(6, 4, 3, 2)
POOL = {"kernel_shape": [3, 3], "strides": [2, 2]}
STANDARD = [
    ("Conv", IMAGE, [FILTERS], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ("Conv", IMAGE, [FILTERS], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ("Conv", IMAGE, [FILTERS, floats(6)], {"pads": [0, 1, 2, 3], "dilations": [2, 1]}),
    ("Conv", (2, 4, 9), [floats(6, 2, 3)], {"group": 2, "pads": [2, 0], "opset": 9}),
    ("Gemm", (2, 5), [floats(5, 3), floats(3)], {"alpha": 2.0, "beta": 0.5}),
    ("Gemm", (2, 5), [floats(3, 5)], {"transB": 1}),
    ("MaxPool", IMAGE, [], POOL | {"ceil_mode": 1}),
    ("MaxPool", IMAGE, [], POOL | {"auto_pad": "SAME_UPPER"}),
    ("AveragePool", IMAGE, [], POOL | {"pads": [1, 1, 1, 1]}),
    ("AveragePool", IMAGE, [], POOL | {"pads": [1, 1, 1, 1], "count_include_pad": 1}),
    ("GlobalAveragePool", IMAGE, [], {}),
    ("ReduceMean", IMAGE, [], {"axes": [2, 3], "keepdims": 0}),
    ("ReduceMax", IMAGE, [np.array([-1])], {"opset": 18}),
    ("BatchNormalization", IMAGE, [floats(4), floats(4), floats(4), floats(4) ** 2], {}),
    ("Clip", IMAGE, [], {"min": -0.5, "opset": 9}),
    ("Clip", IMAGE, [None, 0.5], {}),
    ("LeakyRelu", IMAGE, [], {}),
    ("PRelu", IMAGE, [floats(4, 1, 1)], {}),
    ("HardSigmoid", IMAGE, [], {}),
    ("HardSwish", IMAGE, [], {"opset": 14}),
    ("Softmax", IMAGE, [], {"opset": 11}),
    ("Softmax", IMAGE, [], {"axis": 1}),
    ("Sign", (2, 3), [], {}),
    ("Mul", IMAGE, [floats(7)], {}),
    ("Sub", IMAGE, [floats(1, 4, 1, 1)], {}),
    ("Flatten", IMAGE, [], {}),
    ("Reshape", IMAGE, [np.array([0, -1, 7])], {}),
    ("Slice", IMAGE, [np.array([1]), np.array([99]), np.array([1]), np.array([2])], {}),
    ("Pad", IMAGE, [], {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "value": 2.0, "opset": 9}),
    ("Pad", IMAGE, [np.array([0, 0, 1, 2, 0, 0, 2, 1])], {"mode": "reflect"}),
    ("Upsample", IMAGE, [np.float32([1, 1, 2, 3])], {"opset": 9}),
    ("Resize", IMAGE, [None, None, np.array([2, 4, 9, 4])], {}),
]


@pytest.mark.parametrize(("kind", "shape", "constants", "attributes"), STANDARD)
def test_standard_ops_match_onnx_runtime(kind, shape, constants, attributes):
    x = floats(*shape)
    x.flat[0] = 0
    path = one_node(kind, x, *constants, **attributes)
    assert_agree(qcompile.import_onnx(path)(x), runtime_result(path, x))


def assert_matches_qonnx(path, x):
    expected = execute_onnx(ModelWrapper(path).transform(InferShapes()), {"x": x})["y"]
    np.testing.assert_allclose(qcompile.import_onnx(path)(x), expected, atol=1e-6)


TIES = np.arange(-40, 40, dtype=np.float32).reshape(1, -1) / 8


@pytest.mark.parametrize("mode", ["ROUND", "CEIL", "FLOOR", "UP", "DOWN", "HALF_UP", "HALF_DOWN"])
@pytest.mark.parametrize(
    ("bits", "signed", "narrow", "zero"), [(3, 1, 1, 0), (2, 0, 0, 1), (8, 1, 0, 3), (5, 0, 1, 2)]
)
def test_quant_rounds_as_qonnx_does(mode, bits, signed, narrow, zero):
    options = {"signed": signed, "narrow": narrow, "rounding_mode": mode, "domain": QONNX}
    assert_matches_qonnx(one_node("Quant", TIES, 0.5, float(zero), float(bits), **options), TIES)


def test_bipolar_quant_and_multi_threshold_match_qonnx():
    assert_matches_qonnx(one_node("BipolarQuant", TIES, 0.25, domain=QONNX), TIES)
    x, cuts = TIES.reshape(1, 2, 5, 8), np.float32([[-4, -2, -1], [0, 0, 3]])
    options = {"out_scale": 2.0, "out_bias": -3.0, "out_dtype": "INT4", "data_layout": "NCHW"}
    assert_matches_qonnx(one_node("MultiThreshold", x, cuts, domain=QONNX, **options), x)


@pytest.mark.parametrize("domain", [QONNX, "finn.custom_op.general", "onnx.brevitas"])
def test_every_domain_in_use(domain):
    path = one_node("IntQuant", TIES, 1.0, 0.0, 2.0, signed=1, narrow=1, domain=domain)
    assert (qcompile.import_onnx(path)(TIES) == TIES.round().clip(-1, 1)).all()


@pytest.fixture
def resnet():
    x = torch.randn(32, 3, 8, 8)
    model = unsettle(resnet20((3, 8, 8), width=4), x)
    torch.onnx.export(model, (x[:1],), "float.onnx", dynamo=False, input_names=["x"])
    return model, x


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_file_fixed_at_batch_one_runs_at_any_batch(resnet, dynamo):
    model, x = resnet
    torch.onnx.export(model, (x[:1],), "model.onnx", dynamo=dynamo)
    assert_agree(built(qcompile.import_onnx("model.onnx"), x).module(x.numpy()), model(x))


@pytest.mark.parametrize("per_channel", [False, True])
def test_qdq_runs_on_int8_kernels(resnet, per_channel):
    x = resnet[1].numpy()

    class Reader(quantization.CalibrationDataReader):
        samples = iter(x[:, None])

        def get_next(self):
            return next(({"x": sample} for sample in self.samples), None)

    quantization.quantize_static("float.onnx", "qdq.onnx", Reader(), per_channel=per_channel)
    build = built(qcompile.import_onnx("qdq.onnx"), x)
    assert set(build.kernels) == {"int8"}
    expected = np.concatenate([runtime_result("qdq.onnx", sample) for sample in x[:, None]])
    assert np.isclose(build.module(x), expected, atol=1e-5).mean() > 0.9
    assert_agree(build.module(x), expected, tolerance=0.05)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_brevitas_cnns_match_brevitas(bits):
    from brevitas import nn as layers
    from brevitas import quant
    from brevitas.export import export_qonnx

    weights = (
        {"weight_quant": quant.SignedBinaryWeightPerTensorConst}
        if bits == 1
        else {"weight_bit_width": bits}
    )

    def activation():
        if bits == 1:
            return layers.QuantIdentity(quant.SignedBinaryActPerTensorConst)
        return layers.QuantReLU(bit_width=bits)

    x = torch.randn(16, 3, 10, 10)
    model = nn.Sequential(
        layers.QuantIdentity(bit_width=8),
        *(layers.QuantConv2d(3, 32, 3, **weights), nn.BatchNorm2d(32), activation()),
        *(layers.QuantConv2d(32, 40, 3, padding=1, **weights), nn.BatchNorm2d(40), activation()),
        *(nn.MaxPool2d(2), nn.Flatten(), layers.QuantLinear(640, 10, **weights)),
    )
    export_qonnx(unsettle(model, x), x[:1], "model.onnx", dynamo=False)
    build = built(qcompile.import_onnx("model.onnx"), x)
    assert "float" not in build.kernels and (bits > 1 or build.kernels[1:] == ["popcount"] * 2)
    assert_agree(build.module(x.numpy()), model(x))


@pytest.mark.parametrize("target", ["host", "arm"])
@pytest.mark.parametrize(("name", "accuracy"), [("TFC_1W1A", 0.9296), ("TFC_2W2A", 0.9660)])
def test_the_qonnx_zoo_perceptrons(cli, real_data, name, accuracy, target):
    require_target(target)
    source = real_data / "qonnx" / f"{name}.onnx"
    cli("build", source, "--target", target, "--mean=0", "--std=1", "--out", "build")
    layers = json.loads(cli("inspect", "build", "--json"))["layers"]
    assert len(layers) == 4 and "float" not in [layer["kernel"] for layer in layers]
    scores = json.loads(cli("eval", "build", "--data", real_data / "mnist", "--json"))
    assert scores["top1"] == pytest.approx(accuracy, abs=0.0005)


@pytest.mark.parametrize(
    ("kind", "constants", "attributes", "message"),
    [
        ("Sin", [], {}, "not supported:\n  the-node: Sin"),
        ("Relu", [], {"domain": "com.example"}, "the-node: com.example.Relu"),
        ("Relu", [], {"opset": 999}, "opset 999; upgrade onnx"),
        ("Transpose", [], {"perm": [1, 0]}, "the-node: Transpose.*mixing the batch"),
        ("Tile", [np.array([1, 2**40])], {}, "a tensor of over"),
        ("Gemm", [floats(4, 4)], {}, "the-node: Gemm: expected 4 channels"),
    ],
)
def test_what_cannot_be_imported_is_named(kind, constants, attributes, message):
    with pytest.raises(QCompileError, match=message):
        qcompile.import_onnx(one_node(kind, floats(2, 3), *constants, **attributes))


def test_external_data_stays_in_the_files_folder():
    model = onnx.load(one_node("Gemm", floats(1, 3), floats(3, 400)))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")
    assert qcompile.import_onnx("model.onnx").output_shapes == ((400,),)
    model.graph.initializer[0].external_data[0].value = "../weights"
    Path("inner").mkdir()
    Path("inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(QCompileError, match="outside its own folder"):
        qcompile.import_onnx("inner/model.onnx")


def test_a_file_cut_anywhere_gets_a_message():
    whole = Path(one_node("Gemm", floats(1, 3), floats(3, 2))).read_bytes()
    for length in range(len(whole)):
        Path("cut.onnx").write_bytes(whole[:length])
        with pytest.raises(QCompileError, match=r"cut\.onnx"):
            qcompile.import_onnx("cut.onnx")
