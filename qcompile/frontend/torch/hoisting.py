"""Turns functional calls that have parameters or a mode back into modules."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qcompile.frontend.torch.network import Network, free_path, op_name
from qcompile.frontend.torch.tracer import FOLLOWS_MODE

_CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


class ModeFollower(nn.Module):
    """A function such as `F.dropout`, called with this module's `training` flag."""

    def __init__(self, function: Callable[..., Tensor], options: dict[str, Any]) -> None:
        super().__init__()
        self.function, self.options = function, options

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, **{**self.options, "training": self.training, "inplace": False})


def hoist_modules(net: Network, root: nn.Module) -> None:
    """Edit `net`, which was traced from `root`, in place."""
    for node in list(net.graph.nodes):
        if node.op != "call_function":
            continue
        if op_name(node) in ("conv1d", "conv2d", "linear"):
            _hoist_layer(net, node)
        elif op_name(node) == "batch_norm":
            _hoist_batch_norm(net, node, root)
        elif node.kwargs.get("training") == FOLLOWS_MODE:
            assert callable(node.target)
            path = f"{node.meta['path']}.{op_name(node)}".lstrip(".")
            _replace(net, node, path, ModeFollower(node.target, dict(node.kwargs)), node.args[0])


def layer_from_call(name: str, arguments: dict[str, Any]) -> nn.Module:
    """The module that does what `F.conv1d`, `F.conv2d` or `F.linear` does with `arguments`."""
    weight = arguments["weight"]
    options = {key: arguments[key] for key in _CONV_ARGUMENTS[3:] if key in arguments}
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


def layer_arguments(args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    return dict(zip(_CONV_ARGUMENTS, args, strict=False), **kwargs)


def _hoist_layer(net: Network, node: fx.Node) -> None:
    arguments = layer_arguments(node.args, node.kwargs)
    x, weight = arguments.pop("input"), arguments["weight"]
    if all(value.op == "get_attr" for value in arguments.values() if isinstance(value, fx.Node)):
        layer = layer_from_call(op_name(node), _fetch(net, arguments))
        _replace(net, node, weight.target.removesuffix(".weight"), layer, x)


def _hoist_batch_norm(net: Network, node: fx.Node, root: nn.Module) -> None:
    """A subclass of BatchNorm calls the function; traced in eval mode, it would never train."""
    owner = root.get_submodule(node.meta["path"])
    if isinstance(owner, _BatchNorm):
        x = inspect.signature(nn.functional.batch_norm).bind(*node.args, **node.kwargs).args[0]
        kind = nn.BatchNorm2d if len(node.meta["shape"]) == 3 else nn.BatchNorm1d
        norm = kind(
            owner.num_features, owner.eps, owner.momentum, owner.affine, owner.track_running_stats
        )
        norm._parameters, norm._buffers = dict(owner._parameters), dict(owner._buffers)
        _replace(net, node, node.meta["path"], norm, x)


def _fetch(net: Network, arguments: dict[str, Any]) -> Any:
    return fx.map_arg(arguments, lambda node: operator.attrgetter(str(node.target))(net))


def _replace(net: Network, node: fx.Node, path: str, module: nn.Module, x: Any) -> None:
    """Make `node` call `module`, at `path` unless something else in the graph lives there."""
    attributes = [source for source in node.all_input_nodes if source.op == "get_attr"]
    node.op, node.args, node.kwargs, node.target = "call_module", (x,), {}, ""
    for attribute in attributes:
        if not attribute.users:
            net.graph.erase_node(attribute)
    in_use = [str(n.target) for n in net.graph.nodes if n.op in ("get_attr", "call_module")]
    if "." in path or path in net._modules:
        parent, _, name = path.rpartition(".")
        owner = dict(net.named_modules()).get(parent)
        if hasattr(owner, name) and not any(f"{p}.".startswith(f"{path}.") for p in in_use):
            delattr(owner, name)
    node.target = free_path(net, path)
    net.add_submodule(node.target, module)
