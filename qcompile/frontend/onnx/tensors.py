"""What an ONNX tensor can be on its way into the IR, and the node that a converter is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from qcompile.frontend.torch.value import Value, supported
from qcompile.ir import Array, ops

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Coded:
    """An activation that is `level * scale + offset`, kept so until a layer can use its levels."""

    codes: Value
    scale: float = 1.0
    offset: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def without_offset(self) -> "Coded | None":
        """The same values on other levels, if the offset is a whole number of half steps."""
        node, halves = self.codes.node, 2 * self.offset / self.scale
        if not self.offset:
            return self
        if not isinstance(node.op, ops.Threshold) or abs(halves - round(halves)) > 1e-6:
            return None
        levels = 2 * np.array(node.op.levels) + round(halves)
        unit = int(np.gcd.reduce(levels))
        op = replace(node.op, levels=tuple((levels // unit).tolist()))
        return Coded(Value(op(node.input), self.shape), self.scale * unit / 2)


@dataclass(frozen=True)
class Stepped:
    """A constant that is `integers * scale`, each integer being one of `levels`."""

    integers: Array
    scale: Array  # of the same shape
    levels: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.integers.shape


Operand = Value | Coded | Stepped | Array


def varies(x: object) -> bool:
    return isinstance(x, Value | Coded)


def real(x: Operand) -> Value:
    supported(varies(x), "a constant where a tensor that depends on the input belongs")
    if isinstance(x, Coded):
        return x.codes.then(ops.Decode(), ops.Affine(x.scale, x.offset))
    assert isinstance(x, Value)
    return x


def constant(x: Operand) -> Array:
    supported(not varies(x), "a parameter that depends on the input")
    return (x.integers * x.scale).astype(np.float32) if isinstance(x, Stepped) else np.asarray(x)


def moved(x: Operand, move: Callable[[Value], Value]) -> Value | Coded:
    """Apply what only picks or reorders elements, to the codes if there are any."""
    if not isinstance(x, Coded):
        return move(real(x))
    x = x.without_offset() or x
    return replace(x, codes=move(x.codes))


@dataclass(frozen=True)
class Call:
    proto: onnx.NodeProto
    name: str
    opset: int
    batch: int  # the size that the file's shapes assume

    def get(self, attribute: str, default: Any = None) -> Any:
        for found in self.proto.attribute:
            if found.name == attribute:
                value = helper.get_attribute_value(found)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def evaluate(self, *inputs: Array | None) -> list[Array]:
        """The node's results by ONNX's own reference implementation."""
        node = onnx.NodeProto()
        node.CopyFrom(self.proto)
        node.domain, names = "", [f"in{n}" if x is not None else "" for n, x in enumerate(inputs)]
        node.input[:] = names
        sources, results = (
            [helper.make_empty_tensor_value_info(name) for name in side if name]
            for side in (names, node.output)
        )
        graph = helper.make_graph([node], "node", sources, results)
        feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
        values: Any = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, feeds)
        return [np.asarray(value) for value in values]


CONVERTERS: dict[str, Callable[..., Any]] = {}
"""By op type. Each takes a `Call` and the node's inputs, and returns its output or a list."""


def converts(*op_types: str) -> Callable[[F], F]:
    def register(converter: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
