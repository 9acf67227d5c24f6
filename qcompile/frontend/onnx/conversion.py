"""Converts a model's nodes in order, and gathers all that it cannot convert into one refusal."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from qcompile import ir
from qcompile.errors import QCompileError, describe
from qcompile.frontend.onnx import converters, dtypes
from qcompile.frontend.onnx.call import CONVERTERS, STANDARD_DOMAINS, Call
from qcompile.frontend.onnx.constants import fold, is_foldable
from qcompile.frontend.onnx.inputs import fed_inputs, sizes_of
from qcompile.frontend.onnx.reading import all_nodes, opset_of
from qcompile.frontend.onnx.tensors import (
    Operand,
    ShapeMismatch,
    View,
    constant,
    lacks_batch,
    real,
    varies,
    whole_shape,
    with_batch,
)
from qcompile.frontend.torch.value import Value, supported

_READ_ONLY_SHAPES = {"Shape", "Size"}
_RECURRENT = {"RNN", "GRU", "LSTM"}


class Refusal(QCompileError):
    """Every node that could not be converted."""

    shapes_mismatch = False


class Conversion:
    """One reading of a model, at one size of the batch."""

    def __init__(self, model: onnx.ModelProto, batch: int, any_batch: bool = False) -> None:
        self.model, self.batch = model, batch
        self.tensors: dict[str, Operand] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self.template = Call(
            onnx.NodeProto(), "", opset_of(model), batch, any_batch, dtypes=self.dtypes
        )
        self.problems: list[tuple[str, Exception | None]] = []
        # The tensors that a problem has left unknown, and whether each depends on the input.
        self.unknown: dict[str, bool] = {}

    def graph(self, chosen: list[str]) -> ir.Graph:
        """With the `chosen` tensors as its outputs, or if there are none with the model's own."""
        output_names = chosen or [x.name for x in self.model.graph.output]
        inputs = list(map(self._add_input, fed_inputs(self.model.graph)))
        self._convert_graph(self.model.graph, output_names)
        outputs = [
            self._output(name, bool(chosen)) for name in output_names if name not in self.unknown
        ]
        if self.problems:
            lines = "".join(f"\n  {line}" for line, _ in self.problems)
            refusal = Refusal(f"these nodes are not supported:{lines}")
            refusal.shapes_mismatch = any(isinstance(e, ShapeMismatch) for _, e in self.problems)
            raise refusal from next((error for _, error in self.problems if error), None)
        values = list(filter(None, outputs))
        return ir.Graph.of(inputs, [x.node for x in values], [x.shape for x in values])

    def _add_input(self, info: onnx.ValueInfoProto) -> ir.Node:
        shape = tuple(filter(None, sizes_of(info)[1:]))
        self.tensors[info.name] = value = Value(ir.ops.Input(shape)(), shape)
        self.dtypes[info.name] = dtypes.dtype_of(info.type.tensor_type.elem_type)
        return value.node

    def _output(self, name: str, is_chosen: bool) -> Value | None:
        try:
            x = self._tensor(name)
            supported(varies(x), "an output that does not depend on the input")
            if lacks_batch(x) and is_chosen:
                x = with_batch(x, len(whole_shape(x, 1)))
            if isinstance(x, View) and not x.keeps_batch:
                remedy = "to get it with a batch axis in front, name it with --output"
                if not lacks_batch(x):
                    remedy = "--output can name an earlier tensor, whose first axis is the batch"
                raise QCompileError(f"moving or mixing the batch is not supported; {remedy}")
            return real(x)
        except QCompileError as error:
            writers = (
                f"{_name(node, number)}: {node.op_type}, for "
                for number, node in enumerate(self.model.graph.node)
                if name in node.output
            )
            self.problems.append((f"{next(writers, '')}the output {name!r}: {error}", error))
            return None

    def _tensor(self, name: str) -> Operand:
        if name not in self.tensors:
            raise QCompileError(f"no earlier node makes the tensor {name!r}")
        return self.tensors[name]

    def _convert_graph(self, graph: onnx.GraphProto, outputs: Iterable[str]) -> None:
        for tensor in graph.initializer:
            self.tensors[tensor.name] = array = numpy_helper.to_array(tensor)
            self.dtypes[tensor.name] = array.dtype
        needed, rounded, calls = set(outputs), set[str](), []
        for number, node in reversed(list(enumerate(graph.node))):
            if needed.isdisjoint(node.output):
                continue
            needed.update(_names_read(node))
            is_rounded = not rounded.isdisjoint(node.output)
            if converters.rounds(node.op_type, is_rounded):
                rounded.update(node.input)
            name = _name(node, number)
            calls.append(replace(self.template, proto=node, name=name, is_rounded=is_rounded))
        for call in reversed(calls):
            self._convert_node(call, needed)

    def _convert_node(self, call: Call, needed: set[str]) -> None:
        node = call.proto
        on_input = call.kind not in _READ_ONLY_SHAPES and any(
            self.unknown.get(name) or varies(self.tensors.get(name)) for name in _names_read(node)
        )
        label = f"{call.name}: {'.'.join(filter(None, [str(node.domain), call.kind]))}"
        if not _is_known(call, on_input):
            self.problems.append((label + ", a recurrent layer" * (call.kind in _RECURRENT), None))
        elif self.unknown.keys().isdisjoint(_names_read(node)):
            try:
                self._store(call, self._results(call), needed)
                return
            except Exception as error:  # a damaged file can break any assumption of a converter
                self.problems.append((f"{label}: {describe(error)}", error))
        self.unknown.update(dict.fromkeys(filter(None, node.output), on_input))

    def _results(self, call: Call) -> list[Operand]:
        inputs: list[Any] = [self._tensor(name) if name else None for name in call.proto.input]
        if call.kind == "If":
            return self._take_branch(call, inputs[0])
        if call.kind in _READ_ONLY_SHAPES:
            shape = whole_shape(inputs[0], self.batch)
            sizes = shape[call.get("start") : call.get("end")]
            return [np.array(sizes if call.kind == "Shape" else prod(shape), np.int64)]
        converters.check_growth(call, inputs)
        if any(map(varies, inputs)):
            dtypes.check_integer_arithmetic(call)
        elif is_foldable(call) and call.kind not in converters.KEEP_WEIGHTS_QUANTIZED:
            return fold(call, inputs)
        result = CONVERTERS[call.proto.domain, call.kind](call, *inputs)
        return result if isinstance(result, list) else [result]

    def _take_branch(self, call: Call, condition: Operand) -> list[Operand]:
        supported(not varies(condition), "a branch that depends on the input")
        branch = call.get("then_branch" if constant(condition).item() else "else_branch")
        names = [x.name for x in branch.output]
        self._convert_graph(branch, names)
        supported(self.unknown.keys().isdisjoint(names), "its branch")
        self.dtypes.update(zip(call.proto.output, map(self.dtypes.__getitem__, names), strict=True))
        return list(map(self._tensor, names))

    def _store(self, call: Call, results: list[Operand], needed: set[str]) -> None:
        for index, name in enumerate(call.proto.output):
            if name not in needed:
                continue
            supported(index < len(results), f"its output {name!r}")
            self.tensors[name] = result = results[index]
            if isinstance(result, np.ndarray):
                self.dtypes[name] = result.dtype
            elif call.kind != "If":
                self.dtypes[name] = dtypes.result_dtype(call, index)


def _name(node: onnx.NodeProto, number: int) -> str:
    return str(node.name) or f"{node.op_type}_{number}"


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """A subgraph may read any tensor of the graph around it."""
    inner = (reader for attribute in node.attribute for reader in all_nodes(attribute.g))
    return (name for reader in (node, *inner) for name in reader.input if name)


def _is_known(call: Call, on_input: bool) -> bool:
    if (call.proto.domain, call.kind) in CONVERTERS:
        return True
    if call.kind == "If":
        return call.proto.domain in STANDARD_DOMAINS
    return not on_input and is_foldable(call)
