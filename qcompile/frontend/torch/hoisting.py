"""Turns calls of `F.conv2d` and its kin into layers, which methods can quantize."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from qcompile.frontend.torch.geometry import Geometry, filters_first, layer_arguments
from qcompile.frontend.torch.nested import map_leaves
from qcompile.frontend.torch.network import (
    LAYER_FUNCTIONS,
    Network,
    all_modules,
    device_of,
    free_path,
    input_shapes,
    joined,
    op_name,
    remove_dead_code,
)
from qcompile.frontend.torch.probes import noise
from qcompile.frontend.torch.state import preserved

COMPUTED = "computed"
"""The child of a module under which a `FunctionalLayer` for its call stands."""


class FunctionalLayer(nn.Module):
    """A layer that is given its weights in each call, as a pruned or standardised one is.

    `weight` and `bias` hold what they were when it was made, for quantizers to start from.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, geometry: Geometry, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.geometry = geometry
        for name, value in (("weight", weight), ("bias", bias)):
            held = None if value is None else value.detach().clone()
            self.register_buffer(name, held, persistent=False)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.geometry.dimensions:
            return nn.functional.linear(x, weight, bias)
        return self.geometry.apply(x, weight, bias)


def hoist_layers(net: Network) -> None:
    calls = [node for node in net.graph.nodes if _is_layer_call(node)]
    if not calls:
        return
    arguments = [layer_arguments(op_name(node), node.args, node.kwargs) for node in calls]
    values = _values_in_eval_mode(net, [{**given, "input": None} for given in arguments])
    for node, given, found in zip(calls, arguments, values, strict=True):
        name, weight, bias = op_name(node), given["weight"], given.get("bias")
        geometry = Geometry.of_call(name, found)
        if geometry.is_transposed:
            with net.graph.inserting_before(node):
                weight = net.graph.call_function(filters_first, (weight, geometry.groups))
            found = {**found, "weight": filters_first(found["weight"], geometry.groups)}
        node.op, node.target, node.args, node.kwargs = "call_module", "", (given["input"],), {}
        if all(source.op == "get_attr" for source in (weight, bias) if source):
            layer = _standard_layer(name, {**found, **_attributes(net, weight=weight, bias=bias)})
            node.target = _take_place_of_weights(net, weight, bias, layer)
        else:
            layer = FunctionalLayer(geometry, found["weight"], found.get("bias"))
            node.target = free_path(net, joined(node.meta["path"], COMPUTED))
            node.args = (*node.args, weight, bias)
            net.add_submodule(node.target, layer)
    remove_dead_code(net)


def adopt(heir: nn.Module, replaced: nn.Module) -> None:
    """Give a module whatever parameters, buffers and children the one that it replaces had."""
    for table in ("_parameters", "_buffers", "_modules"):
        held = vars(replaced)[table]
        vars(heir)[table].update({name: x for name, x in held.items() if not hasattr(heir, name)})
    heir._non_persistent_buffers_set |= replaced._non_persistent_buffers_set
    heir.training = replaced.training


def _is_layer_call(node: fx.Node) -> bool:
    """True if it applies weights that do not depend on the input to a tensor that does."""
    if node.op != "call_function" or op_name(node) not in LAYER_FUNCTIONS:
        return False
    x, *others = node.all_input_nodes
    return "shape" in x.meta and not any("shape" in other.meta for other in others)


def _values_in_eval_mode(net: Network, wanted: Any) -> Any:
    """`wanted`, with each node in it replaced by a copy of its value."""
    graph, device = fx.Graph(), device_of(net)
    copies: dict[fx.Node, fx.Node] = {}
    graph.graph_copy(net.graph, copies)
    graph.output(fx.map_arg(wanted, copies.__getitem__))
    with torch.no_grad(), preserved(all_modules(net), device):
        inputs = noise(input_shapes(net), (1, 1), device)
        values = fx.Interpreter(net.eval(), graph=graph).run(*inputs)
        return map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, values)


def _attributes(net: Network, **nodes: fx.Node | None) -> Any:
    return fx.map_arg(nodes, lambda node: operator.attrgetter(str(node.target))(net))


def _standard_layer(name: str, arguments: dict[str, Any]) -> nn.Module:
    """The module that does what `F.conv1d`, `F.conv2d` or `F.linear` does with `arguments`."""
    weight = arguments["weight"]
    options = {key: x for key, x in arguments.items() if key not in ("input", "weight", "bias")}
    inputs, outputs = weight.shape[1] * options.get("groups", 1), weight.shape[0]
    if name == "linear":
        layer: nn.Module = nn.Linear(inputs, outputs, device="meta")
    else:
        kind = nn.Conv1d if name == "conv1d" else nn.Conv2d
        layer = kind(inputs, outputs, weight.shape[2:], device="meta", **options)
    for key in ("weight", "bias"):
        value: Any = arguments.get(key)
        is_ready = value is None or isinstance(value, nn.Parameter)
        layer.register_parameter(key, value if is_ready else nn.Parameter(value, False))
    return layer


def _take_place_of_weights(
    net: Network, weight: fx.Node, bias: fx.Node | None, layer: nn.Module
) -> str:
    """Put `layer` where its weights or their module stand, or beside that if it is still needed."""
    path = str(weight.target).removesuffix(".weight")
    parent, _, name = path.rpartition(".")
    owner = net.get_submodule(parent)
    present = getattr(owner, name)
    for source in (weight, bias):
        if source and not source.users:
            net.graph.erase_node(source)
    needed = {
        str(node.target) for node in net.graph.nodes if node.op in ("get_attr", "call_module")
    }
    has_other_bias = getattr(present, "bias", None) is not layer.bias and f"{path}.bias" in needed
    if path in needed or has_other_bias:
        path = free_path(net, path)
    elif isinstance(present, nn.Module):
        adopt(layer, present)
    else:
        delattr(owner, name)
    net.add_submodule(path, layer)
    return path
