"""Every supported op, against PyTorch, in the interpreter and compiled."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qcompile
from support import Lambda, assert_agree, compiled, prepared, unsettle

PER_CHANNEL, PER_PIXEL = torch.linspace(-1, 1, 6).view(6, 1, 1), torch.linspace(0, 1, 63).view(7, 9)

IMAGE_OPS = {
    "activations": [
        *(
            nn.ReLU(),
            nn.ReLU6(),
            nn.LeakyReLU(0.2),
            nn.PReLU(),
            nn.PReLU(6, -0.5),
            nn.Hardtanh(-2, 0.5),
        ),
        *(
            nn.Hardswish(),
            nn.Hardsigmoid(),
            nn.SiLU(),
            nn.Sigmoid(),
            nn.Tanh(),
            nn.Dropout2d(),
            nn.Identity(),
        ),
        *(nn.Softmax(1), nn.LogSoftmax(1), torch.relu, torch.sigmoid, F.silu, torch.abs),
        lambda x: (x * 100).softmax(1),
        lambda x: (x * 100).sigmoid(),
        lambda x: x.clamp(-1, 2).relu().tanh().clamp_max(0.5),
    ],
    "arithmetic": [
        lambda x: 2 - x / 4 + (-x) * 3,
        lambda x: torch.add(x, x.relu(), alpha=2).sub(1).mul(x).div(2),
        lambda x: x * PER_CHANNEL + PER_PIXEL - PER_CHANNEL,
        lambda x: x * x.mean((2, 3), keepdim=True),
        lambda x: x.mean(1, keepdim=True) * x,
        lambda x: x.mean(2, keepdim=True) + x.amax(3, keepdim=True),
        lambda x: x.mean([-1, -2]),
        lambda x: torch.mean(x, dim=3),
        lambda x: x.sum((1, 2, 3)),
    ],
    "pooling": [
        *(nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, 2, 1, ceil_mode=True)),
        *(nn.MaxPool2d((2, 3), 1, 1, dilation=2), nn.MaxPool2d(5, 3, ceil_mode=True)),
        *(nn.AvgPool2d(2), nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
        *(
            nn.AvgPool2d(4, 3, 1, ceil_mode=True),
            nn.AdaptiveAvgPool2d(1),
            nn.AdaptiveAvgPool2d((3, None)),
        ),
        *(nn.AdaptiveAvgPool2d(11), nn.AdaptiveMaxPool2d((2, 4)), nn.Upsample(scale_factor=2)),
        lambda x: F.interpolate(x, size=(10, 4)),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
    ],
    "movement": [
        *(nn.Flatten(), nn.Flatten(2), nn.ZeroPad2d((1, 0, 2, -1)), nn.ReflectionPad2d(2)),
        *(nn.ReplicationPad2d((0, 1, 2, 0)), nn.PixelShuffle(1), nn.ChannelShuffle(2)),
        lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 3), value=1.5),
        lambda x: torch.cat([x[:, 4:], x, x[:, 1:2]], 1),
        lambda x: torch.cat([x, x.relu()], dim=2),
        lambda x: torch.cat(x.chunk(2, 1)[::-1], -1),
        lambda x: torch.split(x, [1, 5], dim=1)[1],
        lambda x: x[:, [5, 0, 0]][..., 1:-1],
        lambda x: x[:, 2],
        lambda x: x.view(x.size(0), 2, 3, 7, 9).transpose(1, 2).contiguous().view(-1, 6, 7, 9),
        lambda x: x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 3),
        lambda x: x.mean((2, 3))[:, :, None, None].expand_as(x).unsqueeze(1).squeeze(1),
    ],
    "layers": [
        *(
            nn.Conv2d(6, 5, (1, 4), (2, 1), (0, 3)),
            nn.Conv2d(6, 9, 3, 3, 4, 2, groups=3, bias=False),
        ),
        *(nn.Conv2d(6, 4, 3, padding=1, padding_mode=mode) for mode in ("reflect", "circular")),
        nn.Conv2d(6, 6, 1, padding=2),
        nn.BatchNorm2d(6),
    ],
}
SEQUENCE_OPS = [
    *(
        nn.Conv1d(6, 4, 3, 2, 2, 2, groups=2),
        nn.Conv1d(6, 4, 3, padding=1, padding_mode="replicate"),
    ),
    *(nn.BatchNorm1d(6), nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2, ceil_mode=True)),
    *(
        nn.AdaptiveAvgPool1d(4),
        nn.AdaptiveMaxPool1d(1),
        nn.Upsample(scale_factor=3),
        nn.ConstantPad1d(2, 1.0),
    ),
    lambda x: x.mean(-1),
]


def side_by_side(operations):
    modules = nn.ModuleList(op for op in operations if isinstance(op, nn.Module))
    slots = [list(modules).index(op) if isinstance(op, nn.Module) else op for op in operations]
    return Lambda(
        lambda m, x: [m.ops[s](x) if isinstance(s, int) else s(x) for s in slots], ops=modules
    )


@pytest.mark.parametrize("target", ["host", "arm"])
@pytest.mark.parametrize("group", [*IMAGE_OPS, "sequences"])
def test_ops_match_pytorch(group, target):
    x = torch.randn(3, 6, 13) if group == "sequences" else torch.randn(3, 6, 7, 9) * 3
    model = unsettle(side_by_side(IMAGE_OPS.get(group, SEQUENCE_OPS)), x)
    build = compiled(qcompile.prepare(model, x, "float"), x, target=target)
    assert_agree(build.module(x.numpy()), model(x), tolerance=1e-5)


@pytest.mark.parametrize("method", ["xnor", "int8"])
def test_quantized_sequences_and_padding_modes(method):
    x = torch.randn(3, 6, 13)
    compiled(prepared(side_by_side(SEQUENCE_OPS[:2]), x, method), x)


def test_several_inputs_and_outputs():
    model = Lambda(
        lambda m, a, b, unused: {"sum": a + m.fc(b)[..., None], "b": b, "again": b},
        fc=nn.Linear(2, 3),
    )
    inputs = torch.randn(4, 3, 5), torch.randn(4, 2), torch.randn(4, 1)
    build = compiled(qcompile.prepare(model, inputs, "float"), *inputs)
    assert build.module.output_shapes == [(3, 5), (2,), (2,)]
