"""Quantized ONNX files: QDQ, QLinear ops and QONNX."""

import numpy as np
import pytest
import torch
from onnx_files import assert_matches_runtime, floats, onnx_file, runtime_results
from onnxruntime import quantization
from qonnx.custom_op.general.intquant import int_quant
from qonnx.custom_op.general.trunc import trunc_v1, trunc_v2
from torch import nn

import qcompile
from qcompile.ir import summarize
from support import Lambda, built

PIXELS = np.arange(256, dtype=np.float32)[None] / np.float32(255)
QONNX = "qonnx.custom_op.general"


def widths(graph):
    return [(x["weight_bits"], x["activation_bits"]) for x in summarize(graph)["layers"]]


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)",
        "d = Div(x, s)  r = Round(d)  y = Mul(r, s)",
    ],
)
def test_a_tie_falls_as_it_does_in_a_division(body):
    path = onnx_file("float[N, 256] x", body, s=2 / 255, z=np.uint8(3))
    actual = built(qcompile.import_onnx(path), PIXELS).module(PIXELS)
    assert np.array_equal(actual, runtime_results(path, PIXELS)[0])


@pytest.mark.parametrize("bits", [2.5, 4.3, 6.5, 8.0, 12.0])
@pytest.mark.parametrize(("signed", "zero"), [(0, 0.0), (1, 0.0), (0, 3.0), (1, 2.0)])
def test_quant_of_any_width_divides_too(bits, signed, zero):
    body = f"y = {QONNX}.Quant <signed = {signed}, narrow = 0> (x, s, z, b)"
    x, numbers = np.c_[PIXELS, -PIXELS], np.float32([2 / 255, zero, bits])
    path = onnx_file("float[1, 512] x", body, **dict(zip("szb", numbers, strict=True)))
    expected = int_quant(x, *numbers, signed, 0, "ROUND")
    np.testing.assert_allclose(qcompile.import_onnx(path)(x), expected, atol=1e-6)


@pytest.mark.parametrize("mode", ["FLOOR", "ROUND"])
def test_both_versions_of_trunc(mode):
    x, numbers = floats(1, 400) * 20, {"s": 0.25, "z": 0.0, "wide": 8.0, "t": 4.0, "narrow": 4.0}
    s, z, wide, t, narrow = np.float32(list(numbers.values()))
    versions = {
        "wide, narrow": trunc_v1(x, s, z, wide, narrow, mode),
        "wide, t, narrow": trunc_v2(x, s, z, wide, 0, 1, t, narrow, mode),
    }
    for rest, expected in versions.items():
        body = f'y = {QONNX}.Trunc <rounding_mode = "{mode}"> (x, s, z, {rest})'
        graph = qcompile.import_onnx(onnx_file("float[1, 400] x", body, **numbers))
        assert np.array_equal(graph(x), expected)


def test_a_clip_between_quantize_and_dequantize_narrows_the_layer():
    body = """
        a = QuantizeLinear(x, s, u)  b = Clip(a, u, three)  c = DequantizeLinear(b, s, u)
        d = QuantizeLinear(w, s, i)  e = Clip(d, lo, hi)  f = DequantizeLinear(e, s, i)
        y = Conv <pads = [1, 1, 1, 1]> (c, f)
    """
    bounds = {"u": np.uint8(0), "three": np.uint8(3), "i": np.int8(0)}
    bounds |= {"lo": np.int8(-4), "hi": np.int8(3)}
    path = onnx_file("float[N, 8, 5, 5] x", body, s=0.3, w=floats(4, 8, 3, 3), **bounds)
    assert widths(assert_matches_runtime(path, floats(2, 8, 5, 5))) == [(3, 2)]


def test_weights_that_finn_left_as_plain_floats_are_quantized():
    steps = f"{QONNX}.MultiThreshold <out_scale = 2.0, out_bias = -1.0> (x, t)"
    path = onnx_file(
        "float[1, 40] x", f"s = {steps}  y = MatMul(s, w)", t=[[0.5]], w=np.sign(floats(40, 6))
    )
    graph, x = qcompile.import_onnx(path), floats(3, 40)
    assert widths(graph) == [(1, 1)]
    assert np.array_equal(graph(x), np.where(x >= 0.5, 1, -1) @ np.sign(floats(40, 6)))


def test_a_quantized_input_goes_straight_to_its_layer():
    body = "y = ConvInteger <pads = [1, 1, 1, 1]> (x, w, z)"
    weights = (floats(4, 3, 3, 3) * 40 + 128).astype(np.uint8)
    path = onnx_file("uint8[N, 3, 5, 5] x", body, w=weights, z=np.uint8(7))
    x = np.random.default_rng(0).integers(0, 256, (2, 3, 5, 5), np.uint8)
    assert widths(assert_matches_runtime(path, x, tolerance=0)) == [(8, 8)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_operator_form_of_onnx_runtimes_quantizer(per_channel):
    def forward(self, x):
        a = self.first(x).relu()
        b = self.pool(torch.cat([a + self.second(a), a * a.sigmoid()], 1))
        return self.last(nn.functional.adaptive_avg_pool2d(b, 1).flatten(1))

    layers = {"first": nn.Conv2d(3, 8, 3), "second": nn.Conv2d(8, 8, 3, padding=1)}
    model, x = (
        Lambda(forward, **layers, pool=nn.MaxPool2d(2), last=nn.Linear(16, 9)),
        floats(8, 3, 8, 8),
    )
    torch.onnx.export(model, (torch.tensor(x),), "float.onnx", dynamo=False, input_names=["x"])

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    options = {"per_channel": per_channel, "activation_type": quantization.QuantType.QUInt8}
    options["reduce_range"] = True  # or ONNX Runtime's own sums saturate on a CPU without VNNI
    form = quantization.QuantFormat.QOperator
    quantization.quantize_static("float.onnx", "q.onnx", Reader(), form, **options)
    graph = assert_matches_runtime("q.onnx", x, tolerance=0.02)
    assert widths(graph) == ([(8, 8)] * 3 if per_channel else [(8, 8), (7, 8), (7, 8)])
