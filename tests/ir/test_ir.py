import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from qcompile import QCompileError, ir
from qcompile.ir import Codebook, Graph, IRError, Window, ops
from qcompile.ir.cuts import float_cuts, integer_cuts
from qcompile.ir.planes import decompose, decompose_centred

CODEBOOKS = [
    (-1, 1),
    (0, 1),
    (-1, 0, 1),
    (0, 1, 2, 3),
    (-3, -1, 1, 3),
    (-90, 0, 127),
    (-4, -2, -1, 0, 1, 2, 4),
]


def example():
    x = ops.Input((2, 3, 3))()
    codes = ops.Threshold(np.zeros((1, 1), np.float32), (-1, 1))(x)
    weight = Codebook.of(np.array([1, -1, 0, 1] * 4).reshape(2, 2, 2, 2), np.array([-1, 0, 1]))
    sums = ops.BitConv(weight, Window((2, 2), padding=((1, 0), (0, 0))))(
        ops.Pack()(codes), name="conv"
    )
    graph = Graph.of([x], [ops.Clip()(ops.Affine([0.5, 2], 1)(sums))])
    return replace(graph, metadata={"classes": ["é", "b"]})


def test_printing():
    assert str(example()).splitlines() == [
        "%0 = input(shape=(2, 3, 3)) : f32[3x3x2]",
        "%1 = threshold(%0, cuts=[0], levels=(-1, 1)) : code(-1,1)[3x3x2]",
        "%2 = pack(%1) : bits(-1,1)[3x3x2]",
        "%3 = bitconv(%2, weight=2-bit[2x2x2x2], window=2x2 pad 1,0,0,0) : int(-6..6)[3x2x2]"
        "  # conv",
        "%4 = affine(%3, scale=[0.5, 2], shift=[1]) : f32[3x2x2]",
        "%5 = clip(%4) : f32[3x2x2]",
        "return %5",
    ]


def test_the_interpreter_by_hand():
    assert example()(np.ones((1, 2, 3, 3))).tolist() == [
        [[[1.5, 1.5], [2, 2], [2, 2]], [[3, 3], [5, 5], [5, 5]]]
    ]
    with pytest.raises(QCompileError, match=r"\(N, 2, 3, 3\), got \(2, 3, 3\)"):
        example()(np.ones((2, 3, 3)))


def test_a_graph_survives_its_file():
    graph, x = example(), np.random.default_rng(0).normal(size=(4, 2, 3, 3))
    ir.save(graph, "graph")
    loaded = ir.load("graph")
    assert str(loaded) == str(graph) and loaded.metadata == graph.metadata
    assert (loaded(x) == graph(x)).all()


def test_newer_and_damaged_files_are_refused():
    ir.save(example(), "graph")
    Path("graph/graph.safetensors").write_bytes(b"short")
    with pytest.raises(QCompileError, match="cannot read the graph in graph"):
        ir.load("graph")
    Path("graph/graph.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(QCompileError, match="format version 2"):
        ir.load("graph")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: ops.Pack()(x), "pack: expected a code tensor, got f32"),
        (lambda x: ops.Affine([1, 2, 3])(x), "3 entries of scale"),
        (lambda x: ops.Affine(np.nan), "not finite"),
        (lambda x: ops.Conv(np.ones((1, 1, 1, 5)))(x), "expected 5 channels"),
        (lambda x: ops.MaxPool(Window((4, 4)))(x), "does not fit"),
        (lambda x: ops.Add()(x, ops.Input((3, 3, 3))()), "do not broadcast"),
        (lambda x: ops.Threshold(np.zeros((1, 1), np.int32), (0, 1))(x), "int32 cuts"),
        (lambda x: Codebook.of(np.array([[0.5]]), np.array([-1, 1])), "not one of its levels"),
    ],
)
def test_ill_typed_nodes_cannot_be_made(make, message):
    with pytest.raises(IRError, match=message):
        make(ops.Input((2, 3, 3))())


def test_the_verifier_marks_the_bad_op():
    graph = example()
    first, second, third, *rest = graph.nodes
    with pytest.raises(IRError, match=r"= pack\(%2\).*\n\^\^\^ an input is not defined before"):
        ir.verify(replace(graph, nodes=(first, third, second, *rest)))
    with pytest.raises(IRError, match=r"bitconv.*\n\^\^\^ this output should be f32"):
        ir.verify(replace(graph, outputs=(rest[0],)))


@pytest.mark.parametrize("levels", CODEBOOKS)
def test_planes_sum_to_the_levels(levels):
    table = np.array([levels])
    plain, centred = decompose(table), decompose_centred(table)
    assert (levels[0] + plain.weights @ plain.bits.T == table).all()
    assert (centred.weights @ (2 * centred.bits.T - 1) == 2 * table).all()


def test_planes_are_few():
    assert [len(decompose_centred(np.array([levels]))) for levels in CODEBOOKS] == [
        1,
        2,
        2,
        3,
        2,
        3,
        6,
    ]


@pytest.mark.parametrize(("bits", "rows"), list(product(range(1, 9), (1, 3))))
def test_codebooks_pack_at_their_width(bits, rows):
    indices = np.random.default_rng(0).integers(0, 2**bits, (3, 1, 1, 7), np.uint8)
    codebook = Codebook(indices, np.arange(2**bits) * np.arange(1, rows + 1)[:, None])
    assert len(codebook.stream.data) == -(-21 * bits // 8)
    assert (
        Codebook.unpack(codebook.stream, indices.shape, codebook.levels).values == codebook.values
    ).all()


def test_cuts_are_the_least_values_that_reach_each_level():
    assert integer_cuts(lambda x: np.clip(x // [3, 100], 0, 2), (2, 2), -10, 10).T.tolist() == [
        [3, 6],
        [11, 11],
    ]
    cuts = float_cuts(lambda x: (x > 0.1) * 1 + (x >= 7), (3, 1))
    assert cuts.ravel().tolist() == [np.nextafter(np.float32(0.1), np.float32(1)), 7, np.inf]


def test_long_chains_need_no_recursion():
    node = x = ops.Input((1,))()
    for _ in range(5000):
        node = ops.Affine(shift=1)(node)
    graph = ir.rewrite(Graph.of([x], [node], [(1,)]), lambda node, shared: None)
    assert graph(np.zeros((1, 1))).item() == 5000
