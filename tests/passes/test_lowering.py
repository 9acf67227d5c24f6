"""Each pass, as the ops before and after it. Every rewrite must keep the graph's meaning."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from qcompile.ir import Codebook, Graph, Window, ops
from qcompile.passes import LoweringPass, PassError, run_passes
from qcompile.passes import lowering as passes
from support import op_names

RANDOM = np.random.default_rng(0)
SIGN = ops.Threshold(np.zeros((1, 1), np.float32), (-1, 1))
BINARY = ops.Conv(Codebook(RANDOM.integers(0, 2, (2, 1, 1, 2), np.uint8), np.array([[-1, 1]])))
FLOAT = ops.Conv(RANDOM.normal(size=(2, 1, 1, 2)).astype(np.float32))
RISING, FALLING = ops.Affine([2, 0.5], [1, -0.25]), ops.Affine([2, -0.5], [1, 0.25])
POOL, FLATTEN = ops.MaxPool(Window((2, 2), (2, 2))), ops.Reshape((1, 1, 32))
SUMS = (SIGN, ops.Decode(), BINARY)
END = (ops.Decode(), ops.Affine())


def chain(*steps, also=None):
    """`also` is the position of a step whose result is an output too."""
    nodes = [ops.Input((2, 4, 4))()]
    for step in steps:
        nodes.append(step(nodes[-1]))
    return Graph.of(nodes[:1], [nodes[-1], *([nodes[also + 1]] if also is not None else [])])


def after(step, graph):
    result = run_passes(graph, [step])
    x = RANDOM.normal(size=(20, 2, 4, 4))
    for ours, theirs in zip(result(x), graph(x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    return " ".join(op_names(result)[1:])


def unchanged(step, graph):
    return after(step, graph) == " ".join(op_names(graph)[1:])


def test_batch_norm_becomes_an_affine():
    norm = ops.BatchNorm([1, 2], [4, 9], [1, -1], [0, 3])
    assert after(passes.FoldBatchNorm(), chain(norm)) == "affine"


def test_affines_merge_unless_the_first_is_needed():
    assert after(passes.MergeAffines(), chain(RISING, FALLING, RISING)) == "affine"
    assert after(passes.MergeAffines(), chain(FLOAT, ops.Affine(2), ops.Affine(0.5))) == "conv"
    assert unchanged(passes.MergeAffines(), chain(RISING, FALLING, also=0))
    assert unchanged(passes.MergeAffines(), chain(*SUMS, ops.Affine()))


def test_scales_fold_into_float_weights_alone():
    assert after(passes.FoldScales(), chain(FLOAT, ops.Affine([2, -3]))) == "conv"
    assert unchanged(passes.FoldScales(), chain(FLOAT, ops.Affine([2, -3]), also=0))
    assert unchanged(passes.FoldScales(), chain(BINARY, ops.Affine([2, -3])))


def test_monotonic_chains_become_integer_thresholds():
    expected = "threshold decode conv threshold decode affine"
    for steps in ((FALLING, SIGN), (RISING, ops.Clip(), FALLING, ops.Round(0, 3))):
        assert after(passes.IntegerThresholds(), chain(*SUMS, *steps, *END)) == expected
    assert unchanged(passes.IntegerThresholds(), chain(*SUMS, RISING, ops.Leaky([-1]), SIGN, *END))
    assert unchanged(passes.IntegerThresholds(), chain(*SUMS, RISING, ops.Round(0, 255), *END))
    assert unchanged(passes.IntegerThresholds(), chain(FLOAT, RISING, SIGN, *END))


def test_quantizers_cross_only_what_they_commute_with():
    hoist = passes.HoistQuantizers()
    assert after(hoist, chain(POOL, RISING, SIGN, *END)) == "affine threshold maxpool decode affine"
    assert after(hoist, chain(POOL, ops.Reshape((1, 1, 8)), SIGN, *END)).startswith(
        "threshold maxpool"
    )
    assert unchanged(hoist, chain(POOL, FALLING, SIGN, *END))
    assert unchanged(hoist, chain(POOL, SIGN, *END, also=0))
    assert unchanged(hoist, chain(ops.AvgPool(POOL.window), SIGN, *END))
    assert unchanged(hoist, chain(FLATTEN, ops.Affine(np.arange(32), -3), SIGN, *END))


def test_only_rising_affines_sink_below_a_maximum():
    assert after(passes.SinkAffines(), chain(*SUMS, RISING, POOL)).endswith("conv maxpool affine")
    assert unchanged(passes.SinkAffines(), chain(*SUMS, FALLING, POOL))


def test_a_dense_layer_absorbs_its_flatten():
    dense = ops.Conv(RANDOM.normal(size=(3, 1, 1, 32)).astype(np.float32))
    assert after(passes.AbsorbFlatten(least_channels=2), chain(FLATTEN, dense)) == "conv"
    assert unchanged(passes.AbsorbFlatten(), chain(FLATTEN, dense))


def test_packing_follows_the_estimate_except_for_binary_layers():
    def dearer(op):
        return passes.PackBits(lambda node: 2.0 if isinstance(node.op, op) else 1.0)

    two_bit = chain(ops.Round(0, 3), ops.Decode(), BINARY, RISING)
    assert after(dearer(ops.Conv), two_bit) == "round pack bitconv affine"
    assert "would cost 2.00x as much" in str(dearer(ops.BitConv)(two_bit))
    assert after(dearer(ops.BitConv), chain(*SUMS, RISING)) == "threshold pack bitconv affine"


def test_duplicates_are_shared_and_dead_code_dropped():
    x = ops.Input((2, 4, 4))()
    graph = Graph.of([x], [ops.Add()(ops.Add()(RISING(x), RISING(x)), FALLING(x))])
    assert after(passes.ShareDuplicates(), graph) == "affine add affine add"
    with_dead = replace(graph, nodes=(*graph.nodes, POOL(x)))
    assert "maxpool" not in after(passes.RemoveDeadCode(), with_dead)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda node: 1 / 0, "ZeroDivisionError"),
        (lambda node: ops.Pack()(node), r"expected a code tensor(.|\n)*clip.*\n\^\^\^"),
        (lambda node: POOL(node), r"maxpool.*\n\^\^\^ this output should be f32\[4x4x2\]"),
    ],
)
def test_a_pass_that_breaks_is_named(rule, message):
    @dataclass(frozen=True)
    class BreakThings(LoweringPass):
        def rule(self, node, shared):
            return rule(node) if isinstance(node.op, ops.Clip) else None

    with pytest.raises(PassError, match=f"pass break-things failed: (.|\n)*{message}"):
        run_passes(chain(ops.Clip()), [passes.FoldBatchNorm(), BreakThings()])
