from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from torch import nn
from torch.nn import functional

import qcompile
from qcompile import QCompileError
from qcompile.data import Preprocess, load_data
from qcompile.methods import METHODS
from qcompile.training import train
from support import Lambda, assert_agree, built, method_spec, prepared, tiny_recipe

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


def test_export_replaces_only_its_own_file():
    graph = qcompile.freeze(prepared(nn.Sequential(nn.Linear(2, 2)), torch.ones(2, 2)))
    for _ in range(2):
        qcompile.export(graph, "ours.onnx")
    Path("theirs.onnx").write_text("precious")
    with pytest.raises(QCompileError, match="qcompile did not write it"):
        qcompile.export(graph, "theirs.onnx")
    assert Path("theirs.onnx").read_text() == "precious"
