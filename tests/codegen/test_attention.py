"""The kernels of attention, products and norms, at sizes that leave tiles partly empty."""

import numpy as np
import pytest
import torch
from onnx_files import floats
from torch.nn import functional

from qcompile import ir
from qcompile.ir import ops
from support import ALL_TARGETS, assert_agree, built

# Rows, heads, queries, keys, the depth of keys and that of values.
SIZES = [(1, 3, 53, 53, 16, 16), (2, 4, 7, 19, 5, 6), (3, 1, 1, 2, 1, 1), (1, 2, 48, 1, 20, 36)]


def attention(rows, heads, queries, keys, depth, value_depth):
    shapes = [(heads * depth, rows, queries), (heads * depth, rows, keys)]
    shapes.append((heads * value_depth, rows, keys))
    inputs, bias = [3 * floats(2, *shape) for shape in shapes], floats(rows, heads, queries, keys)
    bias[..., 1::2] = -np.inf
    depths = depth, depth, value_depth
    op = ops.Attention(depths, strides=depths, heads=heads, scale=0.3, bias=bias)
    nodes = [ops.Input(shape)() for shape in shapes]
    q, k, v = (torch.tensor(x).unflatten(1, (heads, -1)).permute(0, 3, 1, 4, 2) for x in inputs)
    result = functional.scaled_dot_product_attention(q, k, v, torch.tensor(bias), scale=0.3)
    return nodes, op(*nodes), inputs, result.permute(0, 2, 4, 1, 3).flatten(1, 2)


@pytest.mark.parametrize("target", ["host", "arm"])
@pytest.mark.parametrize("sizes", SIZES)
def test_attention_and_its_parts_match_pytorch(sizes, target):
    nodes, node, inputs, expected = attention(*sizes)
    graph = ir.Graph.of(nodes, [node, ops.Affine(2)(node.op.decompose(node))])
    assert_agree(built(graph, *inputs, target=target).module(*inputs), [expected, 2 * expected])


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.sweep
def test_every_target_has_the_kernels_of_a_transformer(target):
    nodes, node, inputs, expected = attention(*SIZES[1])
    turned = ops.Rearrange(((2, (1, 0, 0)),), ((24, (0, 0, 1)),), ((19, (0, 1, 0)),))(nodes[2])
    graph = ir.Graph.of(nodes, [ops.MatMul()(ops.Standardize()(node), turned)])
    normed = functional.layer_norm(expected.movedim(1, -1), [24])
    product = (normed @ torch.tensor(inputs[2]).transpose(1, 2)).movedim(-1, 1)
    assert_agree(built(graph, *inputs, target=target).module(*inputs), product)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 2, 17), (40, 3, 35)])
def test_layer_norm_keeps_its_precision_far_from_zero(shape):
    x, node = floats(2, *shape) + 300, ops.Input(shape)()
    build = built(ir.Graph.of([node], [ops.Standardize(1e-6)(node)]), x)
    expected = functional.layer_norm(torch.tensor(x).double().movedim(1, -1), shape[:1], eps=1e-6)
    np.testing.assert_allclose(build.module(x), expected.movedim(-1, 1), atol=5e-4)
