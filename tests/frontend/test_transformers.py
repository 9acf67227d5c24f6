"""Attention however it is written, from PyTorch and from ONNX, against PyTorch's own result."""

import warnings
from math import inf

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnx_files import assert_matches_runtime, floats, onnx_file
from torch import nn
from torch.nn import functional

import qcompile
from qcompile import ir, models
from qcompile.api.building import lower
from qcompile.codegen.targets import find_target
from qcompile.errors import QCompileError
from qcompile.methods import METHODS
from support import (
    Lambda,
    assert_agree,
    built,
    compiled,
    frozen,
    method_spec,
    prepared,
    tiny_recipe,
)

TOKENS, WIDTH, HEADS = 10, 24, 2
DEPTH = WIDTH // HEADS
BIAS = torch.randn(HEADS, TOKENS, TOKENS, generator=torch.Generator().manual_seed(0))
ALLOWED = (BIAS[0] > 0) | torch.eye(TOKENS, dtype=torch.bool)


def with_heads(attend):
    def block(m, x):
        q, k, v = m.qkv(x).reshape(x.shape[0], -1, 3, HEADS, DEPTH).permute(2, 0, 3, 1, 4).unbind(0)
        return x + m.out(attend(q, k, v).transpose(1, 2).reshape(x.shape))

    return Lambda(block, qkv=nn.Linear(WIDTH, 3 * WIDTH), out=nn.Linear(WIDTH, WIDTH))


def scores(q, k):
    return q @ k.transpose(-2, -1) * DEPTH**-0.5


def by_einsum(q, k, v):
    shares = (torch.einsum("bhid,bhjd->bhij", q, k) / 3).softmax(-1)
    return torch.einsum("...ij,...jd->...id", shares, v)


def by_folding(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.bmm(q / 4, k.transpose(1, 2)).softmax(-1), v).unflatten(0, (-1, HEADS))


def multihead(call, **options):
    return Lambda(call, attention=nn.MultiheadAttention(WIDTH, HEADS, **options))


def sequence_first(m, x):
    return m.layer(x.transpose(0, 1)).transpose(0, 1)


def in_windows(m, x):
    return m.block(x.reshape(-1, TOKENS // 2, WIDTH)).reshape(x.shape)


sdpa = functional.scaled_dot_product_attention
FUSED = {
    "sdpa": lambda: with_heads(sdpa),
    "sdpa with a bias": lambda: with_heads(lambda *x: sdpa(*x, BIAS, scale=0.5)),
    "sdpa with a mask": lambda: with_heads(lambda *x: sdpa(*x, attn_mask=ALLOWED)),
    "causal": lambda: with_heads(lambda *x: sdpa(*x, is_causal=True)),
    "one key head": lambda: with_heads(
        lambda q, k, v: sdpa(q, k[:, :1], v[:, :1], enable_gqa=True)
    ),
    "by hand": lambda: with_heads(lambda q, k, v: scores(q, k).softmax(-1) @ v),
    "with a bias": lambda: with_heads(lambda q, k, v: (scores(q, k) + BIAS).softmax(-1) @ v),
    "with a mask": lambda: with_heads(
        lambda q, k, v: scores(q, k).masked_fill(~ALLOWED, -inf).softmax(-1) @ v
    ),
    "einsum": lambda: with_heads(by_einsum),
    "bmm": lambda: with_heads(by_folding),
    "multihead": lambda: multihead(lambda m, x: m.attention(x, x, x)[0], batch_first=True),
    "masked multihead": lambda: multihead(
        lambda m, x: m.attention(x, x, x, attn_mask=~ALLOWED)[0], batch_first=True
    ),
    "cross": lambda: multihead(
        lambda m, x: m.attention(x[:, :3], x, x.relu(), need_weights=False)[0], batch_first=True
    ),
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, HEADS, 40, batch_first=True),
    "sequence first": lambda: Lambda(
        sequence_first, layer=nn.TransformerEncoderLayer(WIDTH, HEADS, 40, activation="gelu")
    ),
    "windows": lambda: Lambda(in_windows, block=with_heads(sdpa)),
}
APART = {
    "its shares are an output": lambda: multihead(
        lambda m, x: m.attention(x, x, x), batch_first=True
    ),
    "a computed mask": lambda: with_heads(
        lambda q, k, v: sdpa(q, k, v, (k[..., :1].mT > 0) | torch.eye(TOKENS, dtype=torch.bool))
    ),
    "capped": lambda: with_heads(lambda q, k, v: scores(q, k).tanh().softmax(-1) @ v),
    "linear": lambda: with_heads(lambda q, k, v: q.sigmoid() @ (k.sigmoid().transpose(2, 3) @ v)),
    "across queries": lambda: with_heads(lambda q, k, v: scores(q, k).softmax(-2) @ v),
}


def on_patches(make):
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.body(m.stem(x).flatten(2).transpose(1, 2)),
        stem=nn.Conv2d(3, WIDTH, 2, 2),
        body=make(),
    )
    return model.eval(), torch.randn(3, 3, 4, TOKENS)


def through_onnx(model, x, is_open=True, opset=17):
    axes = {"x": {0: "batch"}} if is_open else None
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": opset}
        torch.onnx.export(model, (x[:1],), "model.onnx", dynamo=False, **options)
    return qcompile.import_onnx("model.onnx")


def graph_of(model, x, source):
    if source == "pytorch":
        return frozen(qcompile.prepare(model, x, "float"), x)
    return through_onnx(model, x, is_open=source == "onnx")


SOURCES = "pytorch", "onnx", "onnx of one sample"


@pytest.mark.parametrize(
    ("name", "source"),
    # PyTorch cannot export grouped heads to this opset.
    [(x, y) for x in FUSED for y in SOURCES if x != "one key head" or y == "pytorch"],
)
def test_attention_is_one_kernel(name, source):
    model, x = on_patches(FUSED[name])
    graph = graph_of(model, x, source)
    assert_agree(graph(x.numpy()), model(x))
    lowered = lower(graph, find_target("arm"))
    names = [node.op.name for node in lowered.nodes]
    assert names.count("attention") == 1 and not {"matmul", "softmax"} & set(names)
    (attention,) = (node for node in lowered.nodes if node.op.name == "attention")
    assert attention.op.heads == HEADS
    if source == "pytorch":
        assert_agree(built(graph, x).module(x.numpy()), model(x))
    else:
        assert_agree(lowered(x.numpy()), model(x))


@pytest.mark.parametrize("name", APART)
def test_other_products_run_apart(name):
    model, x = on_patches(APART[name])
    build = built(graph_of(model, x, "pytorch"), x)
    assert_agree(build.module(x.numpy()), model(x))
    assert "matmul" in build.ops
    if name != "a computed mask":
        assert_agree(through_onnx(model, x)(x.numpy()), model(x))


@pytest.mark.parametrize("source", ["pytorch", "onnx"])
@pytest.mark.parametrize("equation", ["oc,bchw->bohw", "co,b...c->b...o"])
def test_an_einsum_with_constant_weights_is_a_layer(equation, source):
    weights, x = torch.randn(4, 4), torch.randn(3, 4, 5, 4)
    model = Lambda(lambda m, x: torch.einsum(equation, weights, x))
    graph = graph_of(model, x, source)
    assert_agree(graph(x.numpy()), model(x))
    assert [node.op.name for node in graph.nodes].count("conv") == 1


def test_folded_rows_may_meet_a_vector():
    vector, x = torch.randn(6), torch.randn(3, 4, 5, 6)
    model = Lambda(lambda m, x: (x.flatten(0, 1) @ vector).reshape(-1, 4, 5))
    assert_agree(graph_of(model, x, "pytorch")(x.numpy()), model(x))


def test_a_build_says_why_attention_stays_apart():
    model, x = on_patches(APART["its shares are an output"])
    steps = built(graph_of(model, x, "pytorch"), x).module.manifest["steps"]
    assert any("another op reads them" in step.get("reason", "") for step in steps)


def test_attention_across_the_batch_is_refused():
    model, x = on_patches(lambda: multihead(lambda m, x: m.attention(x, x, x)[0]))
    with pytest.raises(QCompileError, match="batch"):
        qcompile.prepare(model, x, "float")


@pytest.mark.parametrize("packed", [False, True])
def test_onnx_attention_op(packed):
    shapes = [(2, 5, 8 * n) if packed else (2, n, 5, 8) for n in (4, 2, 2)]
    heads = {"q_num_heads": 4, "kv_num_heads": 2} if packed else {}
    node = helper.make_node("Attention", ["q", "k", "v"], ["y"], is_causal=1, **heads)
    infos = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in zip("qkvy", [*shapes, shapes[0]], strict=True)
    ]
    graph = helper.make_graph([node], "attention", infos[:3], infos[3:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), "model.onnx")
    inputs = [torch.randn(shape) for shape in shapes]
    split = [x.unflatten(2, (-1, 8)).transpose(1, 2) if packed else x for x in inputs]
    expected = sdpa(*split, is_causal=True, enable_gqa=True)
    actual = qcompile.import_onnx("model.onnx")(*(x.numpy() for x in inputs))
    assert_agree(actual, expected.transpose(1, 2).flatten(2) if packed else expected)


def test_is_nan_is_computed_where_it_may_be_true():
    body = "l = Log(x)  n = IsNaN(l)  y = Where(n, x, l)"
    assert_matches_runtime(onnx_file("float[N, 3, 4] x", body), floats(2, 3, 4))


def small_vit(side=12, **options):
    torch.manual_seed(0)
    return models.ViT((3, side, side), 5, 32, 2, **options).eval(), torch.randn(4, 3, side, side)


@pytest.mark.parametrize("source", ["pytorch", "onnx", "norms written out"])
def test_tokens_are_never_transposed(source):
    model, x = small_vit()
    graph = through_onnx(model, x, opset=14) if "norms" in source else graph_of(model, x, source)
    build = built(graph, x)
    assert_agree(build.module(x.numpy()), model(x))
    assert build.ops.count("standardize") == 5
    assert sum(name in ("rearrange", "reshape", "take") for name in build.ops) == 1
    # Only the class token goes through the last block's MLP.
    macs = [layer["macs"] for layer in build.module.manifest["layers"]]
    assert macs[3] == 17 * macs[7]


def test_norms_gelu_and_rounding_have_no_steps_of_their_own():
    model, x = small_vit()
    graph = qcompile.quantize(model, torch.randn(40, 3, 12, 12), bits="8/8")
    build = built(graph, x)
    steps = [step["ops"] for step in build.module.manifest["steps"]]
    assert {ops[0] for ops in steps if "erf" in ops} == {"conv"}
    assert all("round" in ops for ops in steps if ops[0] in ("standardize", "attention"))
    assert_agree(build.module(x.numpy()), model(x), 0.05)


@pytest.mark.parametrize("method", ["float", "int8", "xnor"])
def test_a_crop_is_taken_before_the_layers_that_allow_it(method):
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Hardtanh(), nn.Conv2d(8, 5, 1))
    x = torch.randn(3, 3, 9, 10)
    net = prepared(Lambda(lambda m, x: m.layers(x)[..., 2:4, 5:6], layers=layers), x, method)
    macs = [layer["macs"] for layer in compiled(net, x).module.manifest["layers"]]
    assert macs == [7 * 8 * 8 * 27, 2 * 5 * 8]


def test_memory_grows_linearly_with_the_tokens():
    def memory(side):
        model, x = small_vit(side, patch=2)
        graph = qcompile.freeze(qcompile.prepare(model, x[:1], "float"))
        return built(graph, x[:1]).module.manifest["ram_bytes"]

    assert memory(64) < 4.1 * memory(32)  # 1,025 tokens and 257


@pytest.mark.parametrize("format", ["onnx", "qonnx"])
def test_a_transformer_is_exported_and_stored(format):
    model, x = on_patches(lambda: nn.Sequential(nn.LayerNorm(WIDTH), FUSED["sdpa with a bias"]()))
    ir.save(graph_of(model, x, "pytorch"), "graph")
    qcompile.export(ir.load("graph"), "model.onnx", format)
    session = onnxruntime.InferenceSession("model.onnx")
    assert_agree(session.run(None, {session.get_inputs()[0].name: x[:1].numpy()}), [model(x[:1])])
    assert_agree(qcompile.import_onnx("model.onnx")(x.numpy()), model(x))


@pytest.mark.parametrize("name", ["multihead", "sequence first", "windows"])
def test_dense_layers_round_attention_run_on_popcounts(name):
    model, x = on_patches(FUSED[name])
    net = qcompile.prepare(model, x, "xnor", skip=["stem"]).eval()
    kernels = compiled(net, x).kernels
    assert kernels[1:] == ["popcount"] * (4 if name == "sequence first" else 2)


@pytest.mark.parametrize("method", sorted(METHODS))
@pytest.mark.sweep
def test_every_method_trains_a_transformer(method):
    recipe = tiny_recipe(method_spec(method), model="vit:width=32,depth=2,relu=true", steps=12)
    qcompile.training.train(recipe, "run")
    x = np.random.default_rng(0).standard_normal((2, 1, 8, 8), np.float32)
    assert np.isfinite(built(ir.load("run"), x).module(x)).all()
