"""`lsq`, and how near to a trained network each method starts."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qcompile
from qcompile.ir import summarize
from qcompile.quantizers.learned_step import LearnedStepActivations, LearnedStepWeights
from qcompile.training import Loop
from qcompile.training.batch_norm import refresh_batch_norm
from support import compiled


def trained_like():
    """Its weights and activations are far from the unit range."""
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()


def error_at_start(model, x, method):
    net = qcompile.prepare(model, torch.randn_like(x[:1]), method)
    qcompile.calibrate(net, x.split(8))
    expected = model(x).detach()
    return float((torch.tensor(qcompile.freeze(net)(x.numpy())) - expected).std() / expected.std())


@pytest.mark.parametrize(
    "method", ["lsq:w=8,a=8", "dorefa:w=8,a=8", "qil:w=8,a=8", "int8", "lqnet:w=4,a=4", "lsq"]
)
def test_a_method_starts_near_the_trained_network(method):
    limit = 0.03 if "8" in method else 0.3
    assert error_at_start(trained_like(), torch.randn(32, 3, 8, 8) * 30, method) < limit


def test_int8_gives_each_channel_of_a_depthwise_layer_its_own_range():
    model = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1, groups=4, bias=False)).eval()
    sizes = torch.tensor([1000, 1, 0.1, 30]).view(-1, 1, 1)
    model[0].weight.data /= sizes.repeat_interleave(2, 0)[..., None]
    x = torch.randn(32, 4, 8, 8) * sizes
    assert error_at_start(model, x, "int8:layers=*") < 0.1
    assert error_at_start(model, x, "int8:layers=*,rescale=false") > 0.3
    net = qcompile.prepare(model, x, "int8:layers=*").train()
    assert_close(net(x), net.eval()(x), atol=1e-4, rtol=0)
    compiled(net, x[:2])


def test_calibration_clips_a_rare_outlier_at_few_bits():
    model, x = nn.Sequential(nn.Linear(64, 8)), torch.rand(2048, 64)
    x[0, 0] = 8
    assert error_at_start(model, x, "int8:a=4,layers=*") < 0.2


def test_a_step_moves_as_in_the_paper():
    weight = torch.randn(1, 50)
    quantizer = LearnedStepWeights(weight, (3, 3), groups=1, balanced=False)
    values, step, _ = quantizer(weight)
    (values * step).sum().backward()
    steps, step = weight / step.detach(), step.item()
    slope = torch.where((steps > -4.499) & (steps < 3.499), values - steps, values).sum()
    moved = step * quantizer.step.log_growth.grad
    assert_close(moved, slope.detach().view(1) / (50 * 3) ** 0.5)


def test_signed_activations_keep_both_signs():
    quantizer, x = LearnedStepActivations((4, 4), None), torch.randn(4096, 16)
    values, step, levels = quantizer(x)
    assert levels[0] < -5 and (values * step - x).std() < 0.15


@pytest.mark.parametrize(("widths", "is_kept"), [("w=4,a=4", True), ("w=2,a=2", False)])
def test_learned_steps_carry_over_only_to_the_same_widths(widths, is_kept):
    model, x = trained_like(), torch.randn(4, 3, 8, 8)
    first, second = (qcompile.prepare(model, x, f"lsq:{w}") for w in ("w=4,a=4", widths))
    qcompile.calibrate(first, x)
    second.load_state_dict(first.state_dict())
    layers = [net.get_submodule("2") for net in (first, second)]
    assert bool(layers[1].input_quantizer.seen) == is_kept
    assert torch.equal(*(layer.weight_quantizer.step.first for layer in layers)) == is_kept


@pytest.mark.parametrize(
    ("methods", "expected"),
    [
        (["lsq:layers=*", "int8:layers=@outer"], [8, 4, 4, 8]),
        (["lsq:w=2,layers=2", "lsq:w=3,layers=[24]", "int8:layers=*"], [8, 2, 3, 8]),
        (["int8:layers=*", "float:layers=4"], [8, 8, 32, 8]),
        (["float:layers=*", "lsq:layers=4"], [32, 32, 4, 32]),
    ],
)
def test_the_narrower_glob_wins(methods, expected):
    x = torch.randn(2, 3, 8, 8)
    net = qcompile.prepare(trained_like(), x, methods)
    qcompile.calibrate(net, x)
    assert [layer["weight_bits"] for layer in summarize(qcompile.freeze(net))["layers"]] == expected


@pytest.mark.parametrize("helps", [True, False])
def test_batch_norm_is_measured_again_only_if_validation_rises(helps):
    x = torch.randn(64, 4) + 5
    net = qcompile.prepare(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)), x, "float")
    loop = Loop(net, torch.optim.SGD(net.parameters()), 0, 1, [(x, None)])
    mean = net.get_submodule("0").running_mean
    refresh_batch_norm(loop, lambda: float(mean.sum()) * (1 if helps else -1))
    assert_close(mean, x.mean(0) * helps)
