"""The node that a converter is given, and the table of converters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, version_converter
from onnx.reference import ReferenceEvaluator

from qcompile.ir import Array

F = TypeVar("F", bound=Callable[..., Any])

STANDARD_DOMAINS = ("", "ai.onnx")
REFERENCE_OPSET = 13
"""ONNX's reference implementation gives some older ops the meaning that they have from here on."""


@dataclass(frozen=True)
class Call:
    proto: onnx.NodeProto
    name: str
    opset: int
    batch: int  # the size that shapes are worked out for
    any_batch: bool = False  # true if the file leaves the size of the batch open
    is_rounded: bool = False  # true if the result goes on to be rounded, so its last bit matters
    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)  # of the tensors so far

    @property
    def kind(self) -> str:
        return str(self.proto.op_type)  # protobuf gives bytes if a damaged file's is not UTF-8

    def get(self, attribute: str, default: Any = None) -> Any:
        for found in self.proto.attribute:
            if found.name == attribute:
                value = helper.get_attribute_value(found)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def input_dtype(self, index: int = 0) -> np.dtype[Any]:
        return self.dtypes[self.proto.input[index]]

    def as_kind(self, kind: str) -> "Call":
        """The same attributes on another standard op."""
        proto = onnx.NodeProto(op_type=kind, attribute=self.proto.attribute)
        return replace(self, proto=proto)

    def evaluate(self, *inputs: Array | None) -> list[Array]:
        """The node's results by ONNX's own reference implementation."""
        names = ["" if x is None else f"in{n}" for n, x in enumerate(inputs)]
        feeds = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
        results = [f"out{n}" for n in range(len(self.proto.output))]
        node = onnx.NodeProto(
            op_type=self.kind, input=names, output=results, attribute=self.proto.attribute
        )
        sources = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        sinks = list(map(helper.make_empty_tensor_value_info, results))
        model = helper.make_model(
            helper.make_graph([node], "node", sources, sinks),
            opset_imports=[helper.make_opsetid("", self.opset)],
        )
        if self.opset < REFERENCE_OPSET and self.kind in _CHANGED_MEANING:
            model = version_converter.convert_version(model, REFERENCE_OPSET)
        with np.errstate(all="ignore"):
            values: Any = ReferenceEvaluator(model).run(None, feeds)
        return [np.asarray(value) for value in values]


_CHANGED_MEANING = {"Softmax", "LogSoftmax", "Squeeze", "Unsqueeze"}

CONVERTERS: dict[tuple[str, str], Callable[..., Any]] = {}
"""By domain and op type. Each takes a `Call` and the node's inputs, with None for one left out.

It returns the node's output, or a list of them.
"""


def converts(*kinds: str, domains: tuple[str, ...] = STANDARD_DOMAINS) -> Callable[[F], F]:
    def register(converter: F) -> F:
        CONVERTERS.update({(domain, kind): converter for domain in domains for kind in kinds})
        return converter

    return register
