"""The ops beyond those of plain CNNs, against PyTorch. Their kernels are tested with the IR's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qcompile
from qcompile import QCompileError
from qcompile.ir import summarize
from support import Lambda, assert_agree, frozen, op_names, prepared

X = torch.randn(3, 6, 4, 5, generator=torch.Generator().manual_seed(0)) * 2
BY_CHANNEL, BY_COLUMN = torch.linspace(0.5, 2, 6).view(6, 1, 1), torch.linspace(-1, 1, 5)


def last(x):
    return x.permute(0, 2, 3, 1)


def masked(x):
    y = x.clone()
    y[x > 1] = 3
    y[BY_COLUMN.expand_as(y) < 0] = -1
    return y.masked_fill_(~(x > -1) | (x == 0), 0.5)


OPS = {
    "activations": [
        *(nn.GELU(), nn.GELU("tanh"), nn.ELU(0.5), nn.CELU(2), nn.SELU(), nn.Mish(), nn.RReLU()),
        *(nn.Softplus(), nn.Softplus(2, 1), nn.Softsign(), nn.LogSigmoid(), nn.Tanhshrink()),
        *(nn.GLU(1), nn.Threshold(0.5, -1), nn.AlphaDropout()),
        lambda x: x.clamp(-BY_CHANNEL, x.relu() + 1),
    ],
    "arithmetic": [
        lambda x: (x / 4).exp() + (x.abs() + 1).log() + x.abs().sqrt() + x.square().log1p(),
        lambda x: x**2 + x.pow(3) + (x.abs() + 1) ** -0.5 + 2 ** (x / 4) + (x * x + 1).rsqrt(),
        lambda x: (x.abs() + 1) ** BY_CHANNEL + torch.erf(x) + torch.addcmul(x, x, x, value=0.5),
        lambda x: x / (x.abs() + 1) + 1 / (x * x + 1) + x / BY_CHANNEL + x / (BY_COLUMN + 2),
        lambda x: torch.max(x, -x) + torch.minimum(x, BY_COLUMN) + x.maximum(torch.tensor(0.5)),
        lambda x: x + BY_CHANNEL.expand_as(x) + torch.ones_like(x) + x.new_zeros(len(x), 1, 1, 5),
    ],
    "steps": [
        lambda x: x.sign() + x.round() + x.floor() + x.ceil() + x.trunc() + x.int() + x // 0.7,
        lambda x: (x > 0).float() + (x <= BY_CHANNEL) + (x < x.flip(1)) + (x.round() != 1),
        lambda x: torch.where(x > 0, x.log(), -1) + x.where((x > 1) & (x < 2), BY_COLUMN),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
        masked,
    ],
    "norms": [
        *(nn.GroupNorm(2, 6), nn.InstanceNorm2d(6, affine=True), nn.LocalResponseNorm(3)),
        *(nn.LayerNorm(5), nn.LayerNorm([6, 4, 5]), nn.RMSNorm([4, 5]), F.normalize),
        lambda x: F.layer_norm(last(x), (6,), BY_CHANNEL.flatten(), BY_CHANNEL.flatten()),
    ],
    "reductions": [
        *(nn.Softmax(-1), nn.LogSoftmax(2)),
        lambda x: (x.argmax(1), x.argmin(3), *x.max(1, keepdim=True), x.min(dim=2).values),
        lambda x: (*x.topk(2, 1), *x.flatten(1).topk(3, largest=False), x.amin((1, 2))),
        lambda x: (x.var((2, 3)), x.std(1, unbiased=False), *torch.var_mean(x, dim=1)),
        lambda x: (x.norm(dim=1), x.norm(1, (2, 3), True), x.logsumexp(1), last(x).mean((1, 2))),
    ],
    "resizing": [
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Upsample((7, 3), mode="bilinear", align_corners=True),
        nn.Upsample(scale_factor=1.5, mode="bicubic"),
        lambda x: F.interpolate(x, (2, 3), mode="bilinear", antialias=True),
        lambda x: (
            F.interpolate(x, (3, 2), mode="area"),
            F.interpolate(x[:, :, 0], 9, mode="linear"),
        ),
    ],
    "layers": [
        *(
            nn.ConvTranspose2d(6, 4, 2, 2),
            nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2, dilation=2),
        ),
        *(nn.Linear(5, 3), nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(6, 2, 4, 2, 1))),
        lambda x: x @ torch.outer(BY_COLUMN, BY_COLUMN),
    ],
    "movement": [
        lambda x: torch.stack([x, x.relu()], 1).sum(1) + torch.stack([x, -x], -1).amax(-1),
        lambda x: torch.cat([x, torch.ones(len(x), 2, 4, 5)], 1),
        lambda x: torch.cat(last(x).chunk(2, -1)[::-1], -1)[:, 1:],
        lambda x: (y := x.view(-1, 2, 3, 4, 5)) * y.mean((3, 4), keepdim=True).softmax(2),
        lambda x: x.reshape(-1, 2, 20).permute(1, 0, 2).reshape(2, -1, 3, 4, 5)[1],
        lambda x: F.linear(last(x).reshape(-1, 6).relu(), torch.eye(6)[:3]).view(len(x), 4, 5, 3),
    ],
}


@pytest.mark.parametrize("group", OPS)
def test_ops_match_pytorch(group):
    modules = nn.ModuleList(op for op in OPS[group] if isinstance(op, nn.Module))
    functions = [op for op in OPS[group] if not isinstance(op, nn.Module)]
    for parameter in modules.parameters():
        nn.init.normal_(parameter)
    model = Lambda(lambda m, x: [op(x) for op in (*m.ops, *functions)], ops=modules).eval()
    graph = qcompile.freeze(qcompile.prepare(model, X, "float"))
    expected = [part for y in model(X) for part in (y if isinstance(y, tuple) else [y])]
    assert_agree(graph(X.numpy()), expected, tolerance=1e-5)


def convnext_block():
    def forward(m, x):
        tokens = m.norm(x.flatten(2).transpose(1, 2))
        y = m.narrow(F.gelu(m.widen(tokens.view(len(x), 4, 5, 6)))) * BY_CHANNEL.flatten()
        return x + y.permute(0, 3, 1, 2)

    return Lambda(forward, norm=nn.LayerNorm(6), widen=nn.Linear(6, 8), narrow=nn.Linear(8, 6))


@pytest.mark.parametrize("method", ["float", "int8", "xnor"])
def test_a_linear_over_tokens_moves_nothing(method):
    graph = frozen(prepared(convnext_block(), X, method), X)
    assert not {"take", "rearrange"} & set(op_names(graph))
    bits = {"float": 32, "int8": 8, "xnor": 1}[method]
    assert [layer["weight_bits"] for layer in summarize(graph)["layers"]] == [bits] * 2


@pytest.mark.filterwarnings("ignore:.*will only act")
@pytest.mark.parametrize(("method", "bits"), [("int8", 8), ("xnor", 1), ("pmf", 1)])
def test_a_transposed_convolution_is_quantized(method, bits):
    model = nn.Sequential(nn.ConvTranspose2d(6, 4, 2, 2, groups=2))
    net = prepared(model, X, method)
    (layer,) = summarize(frozen(net, X))["layers"]
    assert (layer["name"], layer["weight_bits"]) == ("0", bits)
    if method == "int8":
        assert_agree(net(X), model(X), tolerance=0.03)


@pytest.mark.parametrize("method", ["float", "int8"])
def test_layers_work_on_rows_folded_into_the_batch(method):
    def forward(m, x):
        groups = m.conv(x.view(-1, 2, 4, 5))
        gated = (groups * groups.mean(1, keepdim=True).sigmoid()).view(x.shape)
        gated.flatten(1).relu_()
        return m.norm(m.linear(last(gated).reshape(-1, 6))).view(len(x), 20, 3)

    layers = {"conv": nn.Conv2d(2, 2, 1), "linear": nn.Linear(6, 3), "norm": nn.BatchNorm1d(3)}
    frozen(prepared(Lambda(forward, **layers), X, method), X)


def test_shuffles_need_no_table():
    model = nn.Sequential(nn.ChannelShuffle(2), nn.Conv2d(6, 8, 1), nn.PixelShuffle(2))
    graph = frozen(qcompile.prepare(model, X, "float"), X)
    assert all(len(node.op.channels) <= 6 for node in graph.nodes if node.op.name == "take")


def test_one_refusal_lists_every_unsupported_op():
    model = nn.Sequential(
        Lambda(lambda m, x: torch.erfinv(x).relu()),
        Lambda(lambda m, x: m.lstm(x.flatten(2))[0], lstm=nn.LSTM(20, 3, batch_first=True)),
        Lambda(lambda m, x: (torch.lgamma(x), torch.erfinv(x))[1].cumsum(1)),
    )
    with pytest.raises(QCompileError) as refusal:
        qcompile.prepare(model, X, "float")
    lines = [line.partition(f", {__file__}:")[0] for line in str(refusal.value).splitlines()]
    assert lines == [
        *("the op erfinv is not supported", "  in module '0'", "  in module '2'"),
        *("the op lstm is not supported", "  in module '1.lstm'"),
        *("the op cumsum is not supported", "  in module '2'"),
    ]
