"""Compares a frozen graph with the network that it came from.

Comparing outputs alone would refuse sound graphs: a sum that rounds another way can flip a sign,
and the flip grows through a binary network. So the two run side by side, and after each call the
graph takes up the network's result. That also finds the very call at which they part.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from qcompile import ir
from qcompile.errors import QCompileError, describe
from qcompile.frontend.torch.dataflow import Dataflow, Flow
from qcompile.frontend.torch.nested import tensors_in
from qcompile.frontend.torch.network import Network, device_of, located
from qcompile.frontend.torch.probes import noise
from qcompile.frontend.torch.value import Value, to_array
from qcompile.frontend.torch.watcher import Call, line_of
from qcompile.ir import Array, Node
from qcompile.ir.graph import ancestors
from qcompile.ir.interpreter import evaluate
from qcompile.ir.types import to_channels_first, to_channels_last

PROBES = (0.02, 1, 300), (10,)
"""The magnitude of each sample of each batch."""
TOLERANCE, CANCELLATION = 1e-3, 1e-5
"""The error allowed, as a share of a call's largest result and of its largest operand."""


class Step(NamedTuple):
    """A call that was converted, and what each of its results became."""

    name: str
    values: list[Any]


def check_graph(net: Network, graph: ir.Graph, steps: Sequence[Step]) -> None:
    """Raise unless `graph`, which `steps` made, computes what `net` does."""
    for magnitudes in PROBES:
        inputs = noise(graph.input_shapes, magnitudes, device_of(net))
        checker = _Checker(net, graph, steps, inputs)
        try:
            with np.errstate(all="ignore"):
                checker.check()
        except QCompileError:
            raise
        except Exception as error:
            if len(magnitudes) > 1:  # many models squeeze a batch of one away, and then fail
                message = f"it fails on a batch of {len(magnitudes)}: {describe(error)}"
                raise located(message, checker.failed_in or checker.path, line_of(error)) from error


class _Checker(Dataflow):
    def __init__(
        self, net: Network, graph: ir.Graph, steps: Sequence[Step], inputs: list[Tensor]
    ) -> None:
        super().__init__(net)
        self.graph, self.steps, self.inputs = graph, iter(steps), inputs
        self.batch = len(inputs[0])
        self.readers = Counter(source for node in graph.nodes for source in node.inputs)
        self.readers.update(graph.outputs)
        self.arrays = {
            node: to_channels_last(to_array(x))
            for node, x in zip(graph.inputs, inputs, strict=True)
        }
        self.left_the_steps = ""  # where the network made another call than it had before

    def check(self) -> None:
        shapes = self.graph.input_shapes
        outputs = self.run(self.inputs, list(map(Value, self.graph.inputs, shapes)))
        if len(outputs) != len(self.graph.outputs):
            raise QCompileError(self._disagreement())
        for x, node, shape in zip(
            outputs, self.graph.outputs, self.graph.output_shapes, strict=True
        ):
            if not self._agrees(Value(node, shape), x, [x]):
                raise QCompileError(self.left_the_steps or self._disagreement())

    def on_data(self, call: Call, args: Any, kwargs: Any, results: list[Tensor]) -> list[Flow]:
        step = None if self.left_the_steps else next(self.steps, None)
        if step is None or (step.name, len(step.values)) != (call.name, len(results)):
            self.left_the_steps = self.left_the_steps or self._disagreement()
        else:
            for value, result in zip(step.values, results, strict=True):
                if isinstance(value, Value) and self.readers[value.stored]:
                    self._check_and_take_up(value, result, call)
        return [Flow(None)] * len(results)

    def _check_and_take_up(self, value: Value, result: Tensor, call: Call) -> None:
        if not self._agrees(value, result, [x for x in tensors_in(call.args) if self.flow_of(x)]):
            raise QCompileError(self._disagreement())
        theirs = to_array(result).reshape(self.batch, *value.shape)
        stored = theirs.transpose(0, *np.argsort(value.order) + 1) if value.order else theirs
        self.arrays[value.stored] = to_channels_last(stored)

    def _agrees(self, value: Value, result: Tensor, operands: list[Tensor]) -> bool:
        ours = to_channels_first(self._evaluate(value.stored), value.stored_shape)
        ours = ours.transpose(0, *np.add(value.order, 1)) if value.order else ours
        if ours.size != result.numel():
            return False
        ours, theirs = ours.reshape(self.batch, -1), to_array(result).reshape(self.batch, -1)
        inputs = [
            to_array(x).reshape(self.batch, -1) for x in operands if x.numel() % self.batch == 0
        ]
        allowed = TOLERANCE * _largest(theirs) + CANCELLATION * sum(map(_largest, inputs), 0.1)
        # Outside a function's domain, the two need not give the same NaN or infinity.
        is_sound = np.all([np.isfinite(x).all(axis=1) for x in (theirs, *inputs)], axis=0)
        return bool((np.abs(ours - theirs) <= allowed)[is_sound].all())

    def _evaluate(self, last: Node) -> Array:
        for node in list(ancestors([last], known=self.arrays)):
            self.arrays[node] = evaluate(node, [self.arrays[x] for x in node.inputs], self.batch)
            self.readers.subtract(node.inputs)
            for source in set(node.inputs):
                if not self.readers[source]:
                    del self.arrays[source]
        return self.arrays[last]

    def _disagreement(self) -> str:
        return self.problem(
            f"the frozen graph disagrees with the network on a batch of {self.batch}: in eval mode "
            "it may be random, keep state between calls, depend on the batch size, compute outside "
            "PyTorch, or have a freeze method that differs from its forward"
        )


def _largest(samples: Array) -> Array:
    return np.abs(samples).max(axis=1, keepdims=True, initial=0)
