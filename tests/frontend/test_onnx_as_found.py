"""ONNX files as people have them, and the corners of ONNX's specification."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx_files import assert_matches_runtime, floats, onnx_file, runtime_results
from torch import nn
from torch.nn import functional

import qcompile
from qcompile import QCompileError
from support import Lambda, assert_agree, op_names

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
IMAGES = "float[N, 4, 6, 7] x"


def refusal(path, **options):
    with pytest.raises(QCompileError) as raised:
        qcompile.import_onnx(path, **options)
    return str(raised.value)


@pytest.mark.parametrize("shape", [(3, 5, 8), "3x5x8", ["3X5X8"], [np.array([3, 5, 8])]])
def test_open_sizes_come_from_the_input_shape(shape):
    path = onnx_file("float[N, 3, H, W] x", "y = GlobalMaxPool(x)")
    assert_matches_runtime(path, floats(2, 3, 5, 8), input_shape=shape)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (None, "has open sizes, 3x?x?; give one sample's with --input-shape"),
        ("1x3x8x8", "one sample of the input 'x' is 3x?x?, not 1x3x8x8"),
        ("8x8x3", "is 3x?x?, not 8x8x3"),
        ("3x0x8", "positive sizes"),
        ("3x-1x8", "positive sizes"),
        ("3x99999x99999", "an input of over"),
        (["3x8x8", "3x8x8"], "one input shape for each of its inputs, in order: 'x'"),
    ],
)
def test_a_missing_or_bad_input_shape_is_explained(shape, message):
    assert message in refusal(onnx_file("float[N, 3, H, W] x", "y = Relu(x)"), input_shape=shape)


def test_each_input_has_its_shape():
    path = onnx_file("float[N, C, H] x, float[] z", "y = Mul(x, z)")
    assert_matches_runtime(path, floats(3, 2, 5), floats(3, 2, 1), input_shape=["2x5", (2, 1)])


def test_any_tensor_can_be_an_output():
    path, x = (
        onnx_file(IMAGES, "inner = Neg(x)  rectified = Relu(inner)  y = Sin(inner)"),
        floats(2, 4, 6, 7),
    )
    assert_agree(qcompile.import_onnx(path, outputs=["rectified", "inner"])(x), [(-x).clip(0), -x])
    assert "did you mean 'rectified'" in refusal(path, outputs=["rectify"])


def test_a_named_output_gets_back_the_batch_that_a_file_dropped():
    body = """
        t = Transpose <perm = [0, 2, 3, 1]> (x)  boxes = Reshape(t, rows)  s = Sigmoid(boxes)
        moved = Add(boxes, anchors)  y = Concat <axis = 0> (s, moved)
    """
    path = onnx_file("float[1, 4, 3, 5] x", body, rows=[-1, 2], anchors=floats(30, 1))
    assert "to get it with a batch axis in front, name it with --output" in refusal(path)
    x = floats(3, 4, 3, 5)
    expected = np.stack([runtime_results(path, sample)[0] for sample in x[:, None]])
    assert_agree(qcompile.import_onnx(path, outputs=["y"])(x), expected)


def test_the_commands_take_a_shape_and_outputs(cli):
    path = onnx_file("float[N, 3, H, W] x", "c = Conv(x, w)  y = Sin(c)", w=floats(2, 3, 1, 1))
    options = "--input-shape", "3x4x5", "--output", "c"
    cli("build", path, fails="--input-shape")
    assert json.loads(cli("inspect", path, *options, "--json"))["layers"][0]["macs"] == 120
    cli("build", path, *options, "--out", "build")
    assert qcompile.runtime.load("build")(floats(1, 3, 4, 5)).shape == (1, 2, 4, 5)
    cli("inspect", "build", *options, fails="are for an ONNX file")


def test_one_refusal_lists_every_unsupported_node():
    body = """
        a = Sin(x)  b = Relu(a)  c = Cos(b)  s = Shape(c)  d = ConstantOfShape(s)
        e = Pow(x, x)  f = LSTM(x, w, w)  y = Sum(c, d, e, f)
    """
    lines = refusal(onnx_file("float[N, 4, 4] x", body, w=floats(1, 4, 4))).splitlines()
    assert [line.strip() for line in lines[1:]] == [
        "Sin_0: Sin",
        "Cos_2: Cos",
        "Pow_5: Pow: a power whose base and exponent both depend on the input is not supported",
        "LSTM_6: LSTM, a recurrent layer",
    ]


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("m.tflite", b"\x1c\0\0\0TFL3", "is a TensorFlow Lite model; convert it"),
        ("m.onnx", b"\x89HDF\r\n\x1a\n", "as Keras saves"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.onnx", b"\n<!DOCTYPE html>", "a web page"),
        ("m.pb", b"\n\x05hello", "a TensorFlow graph"),
        ("m.pt", None, "is a PyTorch file"),
    ],
)
def test_another_format_is_named(name, start, message):
    Path(name).write_bytes(start + bytes(40)) if start else torch.save(nn.Linear(2, 2), name)
    assert message in refusal(name)


@pytest.mark.parametrize("opset", [7, 8])
def test_old_opsets_are_converted(opset):
    body = """
        a = Conv <kernel_shape = [1, 1]> (x, w)  b = BatchNormalization(a, s, s, s, s)
        c = Upsample <scales = [1.0, 1.0, 2.0, 3.0], mode = "linear"> (b)  y = Softmax(c)
    """
    path = onnx_file(IMAGES, body, opset, w=floats(3, 4, 1, 1), s=floats(3) ** 2)
    assert_matches_runtime(path, floats(2, 4, 6, 7))


@pytest.mark.parametrize(
    "body",
    [
        "y = Unsqueeze <axes = [3, 1]> (x)",
        "d = Unsqueeze <axes = [2, 0]> (w)  y = Add(x, d)",
        "d = Softmax <axis = 0> (c)  y = Add(x, d)",
        "d = Softmax (c)  y = Add(x, d)",
        "d = LogSoftmax <axis = 1> (c)  y = Add(x, d)",
        "y = Softmax <axis = 2> (x)",
        "d = ReduceSum <axes = [2, 0]> (c)  y = Add(x, d)",
        "d = Clip(c, one)  y = Add(x, d)",
    ],
)
@pytest.mark.parametrize("opset", [11, 12])
def test_ops_mean_what_they_did_in_their_opset(body, opset):
    path = onnx_file(IMAGES, body, opset, c=floats(4, 6, 7), w=floats(4, 7), one=1.0)
    assert_matches_runtime(path, floats(2, 4, 6, 7))


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, zero, one, zero)",
        "y = Slice(x, zero, many, zero)",
        "y = Slice(x, minus_many, end, zero)",
        "y = Slice(x, minus_one, minus_end, zero, minus_one)",
        "y = Gather(x, zero)",
        "y = Gather(x, minus_one)",
        "y = Flatten <axis = 0> (x)",
        "y = ReduceMean <axes = [0]> (x)",
        "y = ReduceMax(x)",
        "y = Softmax <axis = 0> (x)",
        "y = Concat <axis = 0> (x, x)",
        "y = ArgMax(x)",
        "s = Size(x)  f = Cast <to = 1> (s)  y = Div(x, f)",
    ],
)
def test_an_open_batch_is_not_taken_for_one_sample(body):
    numbers = {"zero": [0], "one": [1], "many": [64], "end": [2**63 - 1]}
    numbers |= {f"minus_{name}": [-n] for name, (n,) in numbers.items()}
    assert "batch" in refusal(onnx_file(IMAGES, body, **numbers))


def test_an_open_batch_with_a_one_written_into_a_reshape():
    body = "f = Reshape(x, shape)  y = MatMul(f, w)"
    path, x = onnx_file(IMAGES, body, shape=[1, -1], w=floats(168, 3)), floats(2, 4, 6, 7)
    assert_agree(qcompile.import_onnx(path)(x), x.reshape(2, -1) @ floats(168, 3))


@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (1, 1)])
def test_gemm_broadcasts_its_bias(shape):
    path = onnx_file("float[3, 5] x", "y = Gemm(x, w, c)", w=floats(5, 3), c=floats(*shape))
    assert_matches_runtime(path, floats(3, 5))


@pytest.mark.parametrize("shape", [(3, 1), (3, 3)])
def test_a_bias_for_each_sample_is_refused(shape):
    path = onnx_file("float[3, 5] x", "y = Gemm(x, w, c)", w=floats(5, 3), c=floats(*shape))
    assert "a constant that differs between samples" in refusal(path)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64", "double"])
def test_inputs_of_other_types(dtype):
    path = onnx_file(f"{dtype}[N, 5] x", "f = Cast <to = 1> (x)  y = Div(f, c)", c=255.0)
    assert_matches_runtime(path, np.arange(0, 120, 12).reshape(2, 5).astype(dtype))


@pytest.mark.parametrize("body", ["y = Div(x, x)", "y = Add(x, x)", "y = Cast <to = 3> (x)"])
def test_integer_ops_that_floats_would_get_wrong_are_refused(body):
    assert "uint8" in refusal(onnx_file("uint8[N, 5] x", body, 14))


@pytest.mark.parametrize("to", [6, 9])
def test_casts_from_floats(to):
    path = onnx_file("float[N, 7] x", f"i = Cast <to = {to}> (x)  y = Cast <to = 1> (i)")
    assert_matches_runtime(path, np.float32([[-2.7, -1, -0.2, 0, 0.9, 1, 7.5]]))


def test_where_ignores_the_side_that_it_does_not_take():
    path = onnx_file("float[N, 9] x", "c = Greater(x, z)  l = Log(x)  y = Where(c, l, x)", z=0.0)
    assert_matches_runtime(path, floats(2, 9))


def test_a_branch_on_shapes_is_settled():
    body = """
        s = Shape <start = 1, end = 2> (x)  wide = Greater(s, two)
        y = If(wide) <then_branch = a () => (p) {p = Relu(x)},
                      else_branch = b () => (q) {q = Sin(x)}>
    """
    assert_matches_runtime(onnx_file(IMAGES, body, 15, two=[2]), floats(2, 4, 6, 7))


def shuffled_through_the_batch(self, x):
    n, c, h, w = x.shape
    halves = x.reshape(n * c // 2, 2, h * w).permute(1, 0, 2).reshape(2, -1, c // 2, h, w)
    return halves[0] * halves[1]


def by_groups_in_the_batch(self, x):
    groups = x.reshape(-1, 2, *x.shape[2:])
    return (groups * groups.mean((2, 3), keepdim=True).sigmoid()).softmax(1).reshape(x.shape)


def channels_last_block(self, x):
    return x + self.narrow(functional.gelu(self.wide(self.norm(x.permute(0, 2, 3, 1))))).permute(
        0, 3, 1, 2
    )


def five_axes(self, x):
    boxes = x.reshape(-1, 2, 4, 6, 7).permute(0, 1, 3, 4, 2).sigmoid()
    centres, sizes = boxes.split(2, -1)
    joined = torch.cat([centres * 2 + torch.arange(7.0)[:, None], sizes**2], -1)
    return torch.cat([joined, joined * x[:, :2, :, :1, None]], 3).amax(2)


def block():
    layers = {"norm": nn.LayerNorm(8), "wide": nn.Linear(8, 16), "narrow": nn.Linear(16, 8)}
    return Lambda(channels_last_block, **layers)


MODELS = {
    "shuffle": lambda: Lambda(shuffled_through_the_batch),
    "groups": lambda: Lambda(by_groups_in_the_batch),
    "five axes": lambda: Lambda(five_axes),
    "channels last": block,
    "transposed": lambda: nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2),
    "transposed 1d": lambda: nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(8, 3, 5, 3, 2)),
    "bilinear": lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "bicubic": lambda: nn.Upsample((9, 5), mode="bicubic", align_corners=True),
    "depth to space": lambda: nn.Sequential(nn.PixelShuffle(2), nn.PReLU(2), nn.PixelUnshuffle(2)),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "instance norm": lambda: nn.InstanceNorm2d(8, affine=True),
    "layer norm": lambda: nn.LayerNorm((8, 6, 7)),
    "activations": lambda: nn.Sequential(nn.Mish(), nn.ELU(), nn.Softplus(), nn.GELU("tanh")),
    "normalize": lambda: Lambda(lambda _, x: functional.normalize(x).softmax(2)),
    "top k": lambda: Lambda(lambda _, x: (*x.topk(3, 1), x.argmax(-1), x.flatten(1).argmin(1))),
}


def exported(model, x, opset):
    for parameter in model.parameters():
        parameter.data.normal_()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}, "opset_version": opset}
    torch.onnx.export(model.eval(), (x,), "model.onnx", dynamo=False, **options)
    return qcompile.import_onnx("model.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("name", MODELS)
def test_what_pytorch_exports(name, opset):
    model, x = MODELS[name](), torch.randn(5, 8, 6, 7)
    graph = exported(model, x[:1], opset)
    assert_agree(graph(x.numpy()), model(x), tolerance=1e-5)

    for format in ("onnx", "qonnx"):
        again = qcompile.import_onnx(qcompile.export(graph, f"{format}.onnx", format))
        assert_agree(again(x.numpy()), model(x), tolerance=1e-5)
    onnx.checker.check_model("onnx.onnx", full_check=True)
    assert_agree(runtime_results("onnx.onnx", x.numpy()), model(x), tolerance=1e-5)


@pytest.mark.parametrize("opset", [11, 20])
def test_a_channels_last_block_moves_nothing(opset):
    names = op_names(exported(block(), torch.randn(1, 8, 6, 7), opset))
    assert names.count("conv") == 2 and not {"rearrange", "reshape", "take"} & set(names)
