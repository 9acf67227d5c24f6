"""Each quantizer against its definition."""

import pytest
import torch
from torch.testing import assert_close

from qcompile.quantizers import basis, binary, integer_levels, ternary, uniform

WEIGHT = torch.tensor([[0.9, -0.3, 0.02, 0.0], [-0.6, 0.1, 0.2, -0.1]])
X = torch.tensor([[-1.5, -1.0, -0.25, 0.0, 0.1, 0.4, 0.9, 1.2, 2.0]])


def real(quantizer, x):
    values, scale, _ = quantizer(x)
    return values * scale


def slope(quantizer, x):
    x = torch.nn.Parameter(x.clone())
    real(quantizer, x).sum().backward()
    return x.grad


def test_sign_gradients():
    assert real(binary.SignActivations(), X).tolist() == [[-1, -1, -1, 1, 1, 1, 1, 1, 1]]
    assert slope(binary.SignActivations(), X).tolist() == [[0, 1, 1, 1, 1, 1, 1, 0, 0]]
    assert_close(slope(binary.SignActivations("triangle"), X), (2 - 2 * X.abs()).clamp(min=0))


def test_sign_weights_scale_by_mean_magnitude():
    signs = torch.where(WEIGHT >= 0, 1.0, -1.0)
    assert_close(
        real(binary.SignWeights("filter"), WEIGHT), signs * WEIGHT.abs().mean(1, keepdim=True)
    )
    assert_close(real(binary.SignWeights("layer"), WEIGHT), signs * WEIGHT.abs().mean())


def test_a_weight_pushed_past_one_can_come_back():
    assert slope(binary.SignWeights(), torch.tensor([[3.0, -1.0]])).tolist() == [[1, 1]]


def test_twn():
    expected = torch.tensor([[1.0, -1, 0, 0], [-1, 0, 1, 0]]) * 0.5
    assert_close(real(ternary.TernaryWeights(0.7), WEIGHT), expected)
    assert_close(slope(ternary.TernaryWeights(0.7), WEIGHT), torch.ones(2, 4))


def test_ttq_levels_are_learned_and_scale_the_gradient():
    quantizer = ternary.TrainedTernaryWeights(WEIGHT, 0.05)
    quantizer.log_gains.data = torch.tensor([0.5, 2.0]).log()
    gains = torch.tensor([[2, 0.5, 1, 1], [0.5, 2, 2, 0.5]])
    signs = torch.tensor([[1, -1, 0, 0], [-1, 1, 1, -1]])
    assert_close(real(quantizer, WEIGHT), gains * signs * quantizer.unit, rtol=0.01, atol=0)
    assert_close(slope(quantizer, WEIGHT), gains)
    assert_close(quantizer.log_gains.grad, torch.tensor([-3 * 0.5, 3 * 2]) * quantizer.unit)


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_dorefa(bits):
    def q(x):
        return (x * (2**bits - 1)).round() / (2**bits - 1)

    squashed = WEIGHT.tanh()
    assert_close(
        real(uniform.TanhWeights(bits), WEIGHT),
        2 * q(squashed / (2 * squashed.abs().max()) + 0.5) - 1,
    )
    assert_close(real(uniform.UnitActivations(bits), X), q(X.clamp(0, 1)))


def test_hwgq():
    steps = torch.tensor([[0, 0, 0, 0, 1, 1, 2, 2, 3]])
    assert_close(real(uniform.HalfWaveActivations(), X), steps * 0.538)
    assert_close(
        slope(uniform.HalfWaveActivations(), X), torch.tensor([[0.0, 0, 0, 0, 1, 1, 1, 1, 0]])
    )


def test_qil_maps_its_interval_and_learns_it():
    quantizer = uniform.IntervalActivations(2).eval()
    quantizer.interval.start.data.fill_(0.2)  # the interval is [0.2, 1.2]
    assert (real(quantizer, X) * 3).round().tolist() == [[0, 0, 0, 0, 0, 1, 2, 3, 3]]
    slope(quantizer, X)
    assert quantizer.interval.start.grad < 0 and quantizer.interval.log_width.grad < 0
    assert real(uniform.IntervalWeights(WEIGHT, 2), WEIGHT).tolist() == [
        [1, 0, 0, 0],
        [-1, 0, 0, 0],
    ]


def test_lqnet_finds_the_basis_that_made_the_data():
    vectors = torch.tensor([[0.27, 0.4], [0.9, 1.1]])
    weight = vectors @ (torch.randint(2, (2, 400)) * 2.0 - 1)
    quantizer = basis.BasisWeights(weight, 2)
    assert_close(quantizer.basis.vectors.sort().values, vectors, atol=1e-3, rtol=0)
    assert_close(real(quantizer, weight), weight, atol=0.015, rtol=0)

    x = (torch.rand(50, 20, 2) < 0.3).float() @ torch.tensor([0.6, 1.5])  # mostly 0, as after ReLU
    assert_close(real(basis.BasisActivations(2), x), x, atol=0.01, rtol=0)


def test_lqnet_moves_a_tenth_of_the_way():
    quantizer = basis.BasisWeights(torch.tensor([[1.0, -1.0]]), 1)
    quantizer(torch.tensor([[2.0, -2.0]]))
    assert quantizer.basis.vectors.item() == pytest.approx(1.1, abs=1e-3)


def test_int8_covers_the_range_and_holds_zero_exactly():
    quantizer = uniform.RangeActivations(8)
    assert_close(real(quantizer, X), X, atol=3.5 / 255, rtol=0)
    assert real(quantizer, X)[0, 3] == 0 and len(quantizer(X).levels) == 256
    assert uniform.SymmetricWeights(8)(WEIGHT).values.abs().amax(1).tolist() == [127, 127]


def test_any_levels_become_integers():
    assert integer_levels([-1, 1]) == ([-1, 1], 1)
    assert integer_levels([-0.3, 0.1, 1]) == ([-3, 1, 10], pytest.approx(0.1))
    integers, scale = integer_levels([1, 2**0.5])
    assert [n * scale for n in integers] == pytest.approx([1, 2**0.5], rel=1e-6)
