"""ONNX's own test cases. For the ops that we claim, each is right or is plainly refused."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import qcompile
from qcompile import QCompileError
from qcompile.frontend.onnx.call import CONVERTERS

CLAIMED = {kind for domain, kind in CONVERTERS if not domain and onnx.defs.has(kind)}
NO_USABLE_CASE = {"Cast", "CastLike", "IsNaN", "LayerNormalization"}
"""Their cases all feed NaN, or ask for the statistics that only training needs."""


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def with_inputs(model, fed, inputs):
    """The model with its first `fed` inputs as they are, and the rest as constants."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    names = [x.name for x in model.graph.input]
    del model.graph.input[:]
    for name, x in zip(names[:fed], inputs, strict=False):
        element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element_type, x.shape))
    model.graph.initializer.extend(map(numpy_helper.from_array, inputs[fed:], names[fed:]))
    return model


def with_a_batch(model, fed, inputs):
    """A case's first axis is rarely a batch, so this one gets a batch of one and drops it again."""
    model = with_inputs(model, fed, [x[None] if n < fed else x for n, x in enumerate(inputs)])
    graph, nodes = model.graph, list(model.graph.node)
    del graph.node[:]

    def on_first_axis(kind, source, result):
        if model.opset_import[0].version < 13:
            return helper.make_node(kind, [source], [result], axes=[0])
        return helper.make_node(kind, [source, "first axis"], [result])

    graph.initializer.append(numpy_helper.from_array(np.array([0]), "first axis"))
    graph.node.extend(on_first_axis("Squeeze", f"{x.name}!", x.name) for x in graph.input)
    graph.node.extend(nodes)
    graph.node.extend(on_first_axis("Unsqueeze", x.name, f"{x.name}!") for x in graph.output)
    for x in [*graph.input, *graph.output]:
        x.name += "!"
    return model


def forms(case):
    """Each as a model, its inputs and its outputs."""
    inputs, outputs = ([as_array(x) for x in side] for side in case.data_sets[0])
    if not all(isinstance(x, np.ndarray | np.generic) for x in [*inputs, *outputs]):
        return
    inputs, outputs = [np.asarray(x) for x in inputs], [np.asarray(y) for y in outputs]
    for fed in {1, len(inputs)}:
        if all(x.size and (x.dtype.kind != "f" or np.isfinite(x).all()) for x in inputs[:fed]):
            yield with_inputs(case.model, fed, inputs), inputs[:fed], outputs
            batches = [x[None] for x in inputs[:fed]], [y[None] for y in outputs]
            yield with_a_batch(case.model, fed, inputs), *batches


def verdict(model, inputs, expected):
    onnx.save(model, "case.onnx")
    try:
        graph = qcompile.import_onnx("case.onnx")
    except QCompileError as error:
        cause = error
        while isinstance(cause.__cause__, QCompileError):
            cause = cause.__cause__
        return "refused" if cause.__cause__ is None else f"a Python message: {error}"
    actual = graph(*inputs)
    for ours, theirs in zip(
        actual if isinstance(actual, tuple) else [actual], expected, strict=True
    ):
        tolerance = 1e-2 if theirs.dtype == np.float16 else 1e-5
        is_close = ours.shape == theirs.shape and np.allclose(
            ours, theirs.astype(float), max(tolerance, 1e-3), tolerance, equal_nan=True
        )
        if not is_close:
            return "wrong"
    return "right"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_case_is_wrong_or_gets_a_python_message():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    by_verdict, ops_shown_right = defaultdict(list), set()
    for case in cases:
        kinds = {node.op_type for node in case.model.graph.node}
        if kinds <= CLAIMED and "_expanded" not in case.name:
            for form in forms(case):
                by_verdict[result := verdict(*form)].append(case.name)
                ops_shown_right |= kinds if result == "right" else set()
    right, refused = by_verdict.pop("right"), by_verdict.pop("refused")
    print(f"{len(right)} right, {len(refused)} refused")
    assert not by_verdict
    assert CLAIMED - ops_shown_right <= NO_USABLE_CASE
