"""Turns what a network computes in eval mode into the typed IR."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from qcompile import ir
from qcompile.errors import QCompileError
from qcompile.frontend.torch.converters.movement import REARRANGEMENTS, rearrange
from qcompile.frontend.torch.network import (
    Network,
    called_module,
    device_of,
    input_shapes,
    located,
    module_path,
    op_name,
)
from qcompile.frontend.torch.precision import full_precision
from qcompile.frontend.torch.trace import trace
from qcompile.frontend.torch.value import CONVERTERS, Value, supported
from qcompile.ir.graph import ancestors

BATCH = 2
"""More than one, so that an op which mixes samples shows itself."""


@full_precision()
def to_graph(net: nn.Module) -> ir.Graph:
    """The network's eval mode in the IR, without the checks that `qcompile.freeze` adds."""
    shapes = input_shapes(net)
    assert isinstance(net, Network)
    inputs = [Value(ir.ops.Input(shape)(), shape) for shape in shapes]
    with eval_mode(net), torch.no_grad():
        samples = [torch.zeros(BATCH, *shape, device=device_of(net)) for shape in shapes]
        outputs = _Freezer(net, inputs).convert(samples)
    nodes = [value.node for value in inputs], [value.node for value in outputs]
    graph = ir.Graph.of(*nodes, [value.shape for value in outputs])
    return replace(graph, metadata=net.meta["metadata"])


freeze = to_graph


@contextmanager
def eval_mode(net: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in net.modules()}
    net.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class _Freezer(fx.Interpreter):
    """Runs the network on zeros, which settles shapes and constants, and converts as it goes."""

    def __init__(self, net: fx.GraphModule, inputs: Sequence[Value]) -> None:
        super().__init__(net)
        self.extra_traceback = False
        placeholders = net.graph.find_nodes(op="placeholder")
        self.values: dict[fx.Node, Any] = dict(zip(placeholders, inputs, strict=True))
        self.outputs: list[Value] = []

    def convert(self, samples: Sequence[Tensor]) -> list[Value]:
        self.run(*samples)
        return self.outputs

    def run_node(self, n: fx.Node) -> Any:
        try:
            result = self._run_sample(n)
            args, kwargs = fx.map_arg(
                (n.args, n.kwargs), lambda source: self.values.get(source, self.env[source])
            )
            if n.op == "output":
                self.outputs = [leaf for leaf in tree_leaves(args) if leaf is not None]
                from_input = self.outputs and all(isinstance(x, Value) for x in self.outputs)
                supported(from_input, "an output that is not a tensor computed from the input")
            elif any(source in self.values for source in n.all_input_nodes) and _is_data(result):
                self.values[n] = self._convert(n, args, kwargs, result)
        except QCompileError as error:
            raise located(error, module_path(n), n.meta.get("source", "")) from error
        return result

    def _run_sample(self, node: fx.Node) -> Any:
        try:
            return super().run_node(node)
        except RuntimeError as error:
            raise QCompileError(f"{op_name(node)} fails on a batch of {BATCH}: {error}") from error

    def _convert(self, node: fx.Node, args: Any, kwargs: Any, result: Any) -> Any:
        name, module = op_name(node), called_module(node)
        if name == "getitem" and isinstance(args[0], list):
            return args[0][args[1]]
        if name in REARRANGEMENTS and isinstance(args[0], Value):
            return self._rearrange(node, args[0])

        if module is not None:
            converted = self._convert_module(node, module, args, kwargs)
        else:
            supported(name in CONVERTERS and _is_torch(node), f"the op {name}")
            try:
                inspect.signature(CONVERTERS[name]).bind(*args, **kwargs)
            except TypeError as error:
                raise QCompileError(f"this form of {name} is not supported: {error}") from None
            converted = CONVERTERS[name](*args, **kwargs)

        supported(result.dtype == torch.float32, f"a {result.dtype} tensor")
        supported(result.shape[:1] == (BATCH,), "moving the batch out of the first dimension")
        produced = converted.node if isinstance(converted, Value) else converted
        operands = {x.node for x in tree_leaves((args, kwargs)) if isinstance(x, Value)}
        named = _name_layers(produced, operands, module_path(node) or node.name)
        return Value(named, ()).reshaped(tuple(result.shape[1:]))

    def _convert_module(self, node: fx.Node, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if callable(own := getattr(module, "freeze", None)):
            return own(*args, **kwargs)
        for kind in type(module).__mro__:
            if kind in CONVERTERS:
                return CONVERTERS[kind](module, *args, **kwargs)
        # Any other module came from a training pass, and is made of ops that are known.
        samples = self.fetch_args_kwargs_from_env(node)[0]
        return _Freezer(trace(module, samples), args).convert(samples)[0]

    def _rearrange(self, node: fx.Node, x: Value) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        rest = fx.node.map_aggregate(args[1:], lambda a: a.cpu() if isinstance(a, Tensor) else a)
        others = [source for source in node.all_input_nodes[1:] if source in self.values]
        supported(not others or op_name(node) == "expand_as", "indexing by a computed tensor")
        run = getattr(self, node.op)
        return rearrange(x, BATCH, lambda numbers: run(node.target, (numbers, *rest), kwargs))


def _is_data(result: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))


def _is_torch(node: fx.Node) -> bool:
    """A user's wrapped function may share a name with one of PyTorch's."""
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return node.op == "call_method" or package in ("torch", "_operator")


def _name_layers(result: ir.Node, operands: set[ir.Node], path: str) -> ir.Node:
    """`result`, with `path` on each convolution that stands between it and `operands`."""
    renamed = {node: node for node in operands}
    for node in ancestors([result], known=operands):
        name = node.name or (path if isinstance(node.op, ir.ops.Conv) else "")
        renamed[node] = node.op(*(renamed[source] for source in node.inputs), name=name)
    return renamed[result]
