from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx_files import assert_matches_runtime, floats, onnx_file
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from torch import nn
from torch.nn import functional

import qcompile
from qcompile import QCompileError
from qcompile.data import Preprocess, load_data
from qcompile.methods import METHODS
from qcompile.training import train
from support import Lambda, assert_agree, built, method_spec, op_names, prepared, tiny_recipe

UNEVEN = {"ttq", "lqnet", "ebc"}


def in_onnx_runtime(path, *inputs):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    return session.run(None, dict(zip((i.name for i in session.get_inputs()), inputs, strict=True)))


@pytest.mark.parametrize("name", METHODS)
def test_every_method_exports(cli, name):
    graph = train(tiny_recipe(method_spec(name), steps=12), "run").graph()
    x = Preprocess.stored_in(graph.metadata)(load_data("digits").test.load(np.arange(6))[0])
    cli("export", "run", "--out", "model.onnx")
    assert_agree(in_onnx_runtime("model.onnx", x), graph(x))
    assert_agree(qcompile.import_onnx("model.onnx")(x), graph(x))

    if name in UNEVEN:
        cli("export", "run", "--format", "qonnx", "--out", "q.onnx", fails="evenly spaced levels")
        return
    cli("export", "run", "--format", "qonnx", "--out", "q.onnx")
    assert_agree(execute_onnx(ModelWrapper("q.onnx"), {"input": x[:1]})["output"], graph(x[:1]))
    again = qcompile.import_onnx("q.onnx")
    assert_agree(again(x), graph(x))
    assert again.metadata == graph.metadata


def test_qonnx_comes_back_onto_popcounts():
    x = torch.randn(2, 40, 5, 5)
    model = nn.Sequential(nn.Conv2d(40, 33, 3, padding=1), nn.BatchNorm2d(33), nn.Conv2d(33, 8, 1))
    qcompile.export(qcompile.freeze(prepared(model, x)), "q.onnx", "qonnx")
    assert built(qcompile.import_onnx("q.onnx"), x).kernels == ["popcount"] * 2


def test_every_op_has_a_form_in_onnx():
    def forward(self, x, y):
        a = functional.adaptive_avg_pool2d(functional.hardswish(self.conv(x)), (3, 2))
        b = functional.max_pool2d(
            functional.pad(self.act(x), (1, 0, 2, 1), value=1), 3, 2, ceil_mode=True
        )
        c = functional.interpolate(torch.cat([a, a[:, :1].sigmoid()], 1), scale_factor=2)
        return (
            c.softmax(1),
            functional.avg_pool2d(b, 2, padding=1).flatten(1),
            y * 2 + x.mean((2, 3)),
        )

    inputs = torch.randn(3, 4, 7, 6), torch.randn(3, 4)
    model = Lambda(forward, conv=nn.Conv2d(4, 6, 3, 1, 2, 2, groups=2), act=nn.PReLU(4)).eval()
    path = qcompile.export(qcompile.freeze(qcompile.prepare(model, inputs, "float")), "m.onnx")
    assert_agree(in_onnx_runtime(path, *(x.numpy() for x in inputs)), model(*inputs))


@pytest.mark.parametrize("format", ["onnx", "qonnx"])
@pytest.mark.parametrize(
    "pool",
    [
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.AdaptiveMaxPool2d((4, 3)),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, 1, 1, dilation=3),
        nn.ReflectionPad2d(2),
    ],
    ids=lambda pool: type(pool).__name__,
)
def test_what_export_writes_is_read_back(pool, format):
    x = torch.randn(3, 4, 8, 7)  # of both signs, so the first layer's integers are signed
    model = nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), pool, nn.Conv2d(6, 5, 1))
    graph = qcompile.freeze(prepared(model, x, "int8"))
    again = qcompile.import_onnx(qcompile.export(graph, "m.onnx", format))
    assert_agree(again(x.numpy()), graph(x.numpy()))
    assert op_names(again).count("conv") == 2


def test_ops_that_only_other_files_bring_are_exported():
    body = """
        s = Shape <end = 1> (x)  shape = Concat <axis = 0> (s, rest)  e = Expand(token, shape)
        j = Concat <axis = 1> (e, x)  d = Div(j, third)  f = Floor(d)  c = Less(f, j)
        w = Where(c, f, j)  t = Transpose <perm = [0, 2, 1]> (w)  y = Tile(t, twice)
    """
    constants = {"token": floats(1, 1, 5), "rest": [1, 5], "third": 1 / 3, "twice": [1, 1, 2]}
    path, x = onnx_file("float[N, 3, 5] x", body, 15, **constants), floats(4, 3, 5)
    graph = assert_matches_runtime(path, x)
    assert_agree(assert_matches_runtime(qcompile.export(graph, "again.onnx"), x)(x), graph(x))


def test_export_replaces_only_its_own_file():
    graph = qcompile.freeze(prepared(nn.Sequential(nn.Linear(2, 2)), torch.ones(2, 2)))
    for _ in range(2):
        qcompile.export(graph, "ours.onnx")
    Path("theirs.onnx").write_text("precious")
    with pytest.raises(QCompileError, match="qcompile did not write it"):
        qcompile.export(graph, "theirs.onnx")
    assert Path("theirs.onnx").read_text() == "precious"
