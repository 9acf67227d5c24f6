"""Turns what a network computes in eval mode into the typed IR.

The network runs once, and each call on a tensor that depends on the input is converted as it is
made. Whatever is computed from parameters alone is a constant, however it was computed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qcompile import ir
from qcompile.errors import QCompileError, describe
from qcompile.frontend.torch.conversion import BATCH, check_known, convert
from qcompile.frontend.torch.dataflow import Dataflow, Flow
from qcompile.frontend.torch.graph_check import Step, check_graph
from qcompile.frontend.torch.nested import leaves, map_leaves
from qcompile.frontend.torch.network import Network, all_modules, device_of, input_shapes, located
from qcompile.frontend.torch.precision import full_precision
from qcompile.frontend.torch.probes import noise
from qcompile.frontend.torch.state import preserved
from qcompile.frontend.torch.value import Value
from qcompile.frontend.torch.watcher import Call, line_of

MOST_LISTED = 3
"""Places listed for one kind of refusal."""


@torch.inference_mode(False)
@torch.no_grad()
@full_precision()
def to_graph(net: nn.Module, check: bool = False) -> ir.Graph:
    """The network's eval mode in the IR. With `check`, the two are compared on other inputs."""
    shapes = input_shapes(net)
    assert isinstance(net, Network)
    with preserved(all_modules(net), device_of(net)):
        freezer = _Freezer(net.eval())
        inputs = [Value(ir.ops.Input(shape)(), shape) for shape in shapes]
        outputs = freezer.convert(inputs)
        nodes = [value.node for value in inputs], [value.node for value in outputs]
        graph = ir.Graph.of(*nodes, [value.shape for value in outputs])
        if check:
            check_graph(net, graph, freezer.steps)
    return replace(_with_reciprocals(graph), metadata=net.meta["metadata"])


@contextmanager
def eval_mode(net: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in all_modules(net)}
    net.eval()
    try:
        yield
    finally:
        net.train(modes[net])  # an override may do more than set the flags
        for module, mode in modes.items():
            module.training = mode


class _Freezer(Dataflow):
    """It goes on past what it cannot convert, so that one refusal can list everything."""

    def __init__(self, net: Network) -> None:
        super().__init__(net)
        self.steps: list[Step] = []
        self.projections = {
            id(weight): name.removesuffix(".weight")
            for path, module in net.named_modules()
            if isinstance(module, nn.MultiheadAttention)
            for name, weight in module.named_parameters(path)
        }

    def convert(self, inputs: list[Value]) -> list[Value]:
        samples = noise([x.shape for x in inputs], [1] * BATCH, device_of(self.net))
        try:
            outputs = self.run(samples, inputs)
        except Exception as error:
            where = self.failed_in or self.path, line_of(error) or self.source_of_node()
            raise located(f"it fails on a batch of {BATCH}: {describe(error)}", *where) from error
        flows = [self.flow_of(x) if isinstance(x, Tensor) else None for x in outputs]
        found = [problem for flow in flows if flow for problem in flow.problems]
        if problems := list(self.problems | dict.fromkeys(found)):
            raise QCompileError(_listed(problems))
        if not flows or not all(flows):
            raise located(
                "an output that is not a tensor computed from the input is not supported; what "
                "TorchScript or NumPy computes cannot be followed",
                "",
            )
        values = [flow.value for flow in flows if flow]
        if not all(isinstance(value, Value) for value in values):
            raise located("an output whose first dimension is not the batch is not supported", "")
        return values

    def on_data(self, call: Call, args: Any, kwargs: Any, results: list[Tensor]) -> list[Flow]:
        operands = [x for x in leaves((args, kwargs)) if isinstance(x, Flow)]
        problems = [problem for x in operands for problem in x.problems]
        args, kwargs = map_leaves(lambda x: x.value if isinstance(x, Flow) else x, (args, kwargs))
        values = None
        try:
            check_known(call)
            if all(x.value is not None for x in operands):
                values = convert(call, args, kwargs, results, self._layer_name(call))
        except QCompileError as error:
            problems.append(self.problem(error))
            if call.name == "setitem":  # its effect may be read through any view
                self.problems[problems[-1]] = None
        values = values or list(map(_stand_in, results))
        self.steps.append(Step(call.name, values))
        return [Flow(value, tuple(dict.fromkeys(problems))) for value in values]

    def _layer_name(self, call: Call) -> str:
        """Attention applies two layers' weights itself, so its own path would name them alike."""
        is_dense = call.name == "linear" and len(call.args) > 1
        return self.projections.get(id(call.args[1]), self.path) if is_dense else self.path


def _with_reciprocals(graph: ir.Graph) -> ir.Graph:
    """Multiply instead of dividing by a constant, unless a rounding's tie could then move."""
    rounded: set[ir.Node] = set()
    for node in reversed(graph.nodes):
        rounds = isinstance(node.op, ir.ops.Nearest | ir.ops.Floor)
        if rounds or (node in rounded and isinstance(node.op, ir.ops.Elementwise)):
            rounded.update(node.inputs)
    exact = {node.op for node in rounded}

    def rule(node: ir.Node, shared: ir.Shared) -> ir.Node | None:
        if not isinstance(node.op, ir.ops.DivideBy) or node.op in exact:
            return None
        return ir.ops.Affine(1 / node.op.divisor)(node.input)

    return ir.rewrite(graph, rule)


def _stand_in(result: Tensor) -> Value | None:
    """For the result of a refused call, so that the calls after it can be tried."""
    shape = tuple(result.shape[1:])
    is_batch = result.shape[:1] == (BATCH,) and result.numel()
    return Value(ir.ops.Input(shape)(), shape) if is_batch else None


def _listed(problems: list[str]) -> str:
    """Each kind of problem once, followed by the places where it arose."""
    places: dict[str, list[str]] = {}
    for problem in problems:
        message, _, place = problem.rpartition("\n")
        places.setdefault(message, []).append(place)
    lines = []
    for message, found in places.items():
        lines += [message, *found[:MOST_LISTED]]
        lines += [f"  and in {len(found) - MOST_LISTED} more places"] * (len(found) > MOST_LISTED)
    return "\n".join(lines)
