"""Evaluates the nodes whose inputs are all constants. Any standard op may be one."""

from typing import Any

import onnx
from onnx import numpy_helper

from qcompile.frontend.onnx.call import REFERENCE_OPSET, STANDARD_DOMAINS, Call
from qcompile.frontend.onnx.converters.movement import REARRANGEMENTS, evaluate_move
from qcompile.frontend.onnx.tensors import Operand, Stepped, constant
from qcompile.frontend.torch.value import supported

_WITH_SUBGRAPHS = {"If", "Loop", "Scan", "SequenceMap"}
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_MISREAD_BEFORE = {"Hardmax": REFERENCE_OPSET, "Resize": 11}
"""Before these opsets, neither ONNX's reference nor its version converter has their meaning."""


def is_foldable(call: Call) -> bool:
    is_standard = call.proto.domain in STANDARD_DOMAINS and onnx.defs.has(call.kind)
    return is_standard and call.kind not in _WITH_SUBGRAPHS and not call.kind.startswith(_RANDOM)


def fold(call: Call, inputs: list[Any]) -> list[Operand]:
    if call.kind == "Constant" and call.get("value") is not None:
        return [numpy_helper.to_array(call.get("value"))]
    supported(
        call.opset >= _MISREAD_BEFORE.get(call.kind, 0),
        f"{call.kind} of a constant in opset {call.opset}",
    )
    arrays = [None if x is None else constant(x) for x in inputs]
    if call.kind not in REARRANGEMENTS:
        return list(call.evaluate(*arrays))
    if not isinstance(weight := inputs[0], Stepped):
        return list(evaluate_move(call, *arrays))
    parts = (evaluate_move(call, x, *arrays[1:]) for x in (weight.integers, weight.scale))
    return [Stepped(integers, scale, weight.levels) for integers, scale in zip(*parts, strict=True)]
