"""The built-in models, and small copies of the patterns in widely used ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qcompile
from qcompile.ir import summarize
from qcompile.models import MODELS
from qcompile.training.initial import read_initial
from support import Lambda, assert_agree, built, compiled, frozen, prepared


def unit(inputs, outputs, size=3, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


def inception():
    pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1, ceil_mode=True), unit(16, 5, 1))
    branches = nn.ModuleList([unit(16, 4, 1), nn.Sequential(unit(16, 6, 1), unit(6, 7)), pooled])
    return Lambda(
        lambda m, x: torch.cat([branch(x) for branch in m.branches], 1), branches=branches
    )


def dense_block():
    def forward(m, x):
        features = [x[:, :8]]
        for layer in m.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)

    layers = [
        nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(True), nn.Conv2d(n, 4, 3, padding=1))
        for n in (8, 12)
    ]
    return Lambda(forward, layers=nn.ModuleList(layers))


def fire():
    def forward(m, x):
        x = m.relu(m.squeeze(x))
        return torch.cat([m.relu(m.narrow(x)), m.relu(m.wide(x))], 1)

    convs = {
        "squeeze": nn.Conv2d(16, 4, 1),
        "narrow": nn.Conv2d(4, 8, 1),
        "wide": nn.Conv2d(4, 8, 3, 1, 1),
    }
    return Lambda(forward, relu=nn.ReLU(True), **convs)


def inverted_residual():
    def forward(m, x):
        y = m.depthwise(m.expand(x))
        gate = functional.hardsigmoid(
            m.excite(m.squeeze(functional.adaptive_avg_pool2d(y, 1)).relu())
        )
        result = m.project(gate * y)
        result += x
        return result

    return Lambda(
        forward,
        expand=unit(16, 40, 1, activation=nn.ReLU6),
        depthwise=unit(40, 40, 5, 40, nn.Hardswish),
        squeeze=nn.Conv2d(40, 8, 1),
        excite=nn.Conv2d(8, 40, 1),
        project=nn.Conv2d(40, 16, 1),
    )


@pytest.mark.parametrize("method", ["float", "xnor", "int8"])
@pytest.mark.parametrize("block", [inception, dense_block, fire, inverted_residual])
def test_patterns_of_common_models(block, method):
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(64, 5)
    x = torch.randn(3, 3, 7, 7)
    net = prepared(nn.Sequential(unit(3, 16), block(), *head), x, method, skip=None)
    build = built(qcompile.freeze(net), x)
    assert_agree(build.module(x.numpy()), net(x), tolerance=1e-2 if method == "int8" else 1e-4)
    assert set(build.kernels[1:-1]) == {{"xnor": "popcount"}.get(method, method)}


@pytest.mark.parametrize(
    "name", [name for name in MODELS if not name.startswith(("retinanet", "unet"))]
)
def test_built_in_classifiers_fit_their_data(name):
    deep = name.startswith(("resnet", "plain", "bireal"))
    model = MODELS[name](shape=(2, 17, 20), classes=7, **({"width": 4} if deep else {}))
    x = torch.randn(2, 2, 17, 20)
    graph = frozen(qcompile.prepare(model, x, "float"), x)
    assert graph.output_shapes == ((7,),)
    assert ("add" in {node.op.name for node in graph.nodes}) == name.startswith(
        ("resnet", "bireal", "vit")
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
    ],
)
def test_resnets_have_their_published_sizes(name, parameters):
    with torch.device("meta"):
        assert sum(p.numel() for p in MODELS[name]().parameters()) == parameters


def test_pretrained_resnet18_compiles_to_pytorchs_logits():
    try:
        initial = read_initial("timm/resnet18.a1_in1k")
    except qcompile.QCompileError as error:
        pytest.skip(f"the pretrained weights are out of reach: {error}")
    model, x = MODELS["resnet18"]().eval(), torch.randn(1, 3, 224, 224)
    assert initial.load_into(model) == set(model.state_dict())
    net = qcompile.prepare(model, x, "float")
    assert (
        sum(layer["macs"] for layer in summarize(qcompile.freeze(net))["layers"]) == 1_814_073_344
    )
    assert abs(compiled(net, x).module(x.numpy()) - model(x).detach().numpy()).max() < 1e-3
