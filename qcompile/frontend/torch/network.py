"""The traced model, and questions that passes ask of its nodes."""

import copy
import inspect
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from qcompile.errors import QCompileError
from qcompile.frontend.torch import pickling
from qcompile.frontend.torch.state import copy_computed_tensors
from qcompile.frontend.torch.watcher import plain_name

WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Linear)
LAYER_FUNCTIONS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "linear")
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
_STANDARD = (*WEIGHTED, *DROPOUTS, nn.BatchNorm1d, nn.BatchNorm2d, nn.PReLU)
SOURCE_MODEL = "source_model"


class Network(fx.GraphModule):
    """What `prepare` returns: the model's own modules under their own paths, run by a graph.

    `methods` holds its methods. Its state dict has the model's keys, and its quantizers'.
    """

    methods: nn.ModuleList
    source_model: nn.Module  # not a child; it shares its parameters and modules with the network
    has_loop = False  # whether something calls the methods' hooks

    @classmethod
    def around(cls, model: nn.Module, graph: fx.Graph, constants: dict[str, Any]) -> "Network":
        """The network that runs `graph`, which was recorded from `model`."""
        net = _empty_network(type(model).__name__)
        for name in (*model._modules, *model._parameters, *model._buffers):
            if name in ("methods", SOURCE_MODEL) or hasattr(net, name):
                raise QCompileError(f"the name {name!r} is taken in a network; rename the model's")
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        vars(net).update({name: vars(model)[name] for name in shared})
        vars(net).update({"_modules": dict(model._modules), SOURCE_MODEL: model})
        for node in graph.find_nodes(op="get_attr"):
            net._hold(str(node.target), constants)
        net.graph = graph
        net.meta["model_paths"] = {path for path, _ in model.named_modules(remove_duplicate=False)}
        net.meta["idle_keys"] = [key for key in net.state_dict() if not net._uses(key)]
        net.register_load_state_dict_pre_hook(_fit_stored_state)
        return net

    def _hold(self, target: str, constants: dict[str, Any]) -> None:
        """Keep a constant. Tensors become buffers, to follow the network from device to device."""
        path, _, name = target.rpartition(".")
        owner = self.source_model.get_submodule(path)
        value = constants[target] if target in constants else vars(owner).get(name)
        if isinstance(value, Tensor):
            vars(owner).pop(name, None)
            owner._buffers[name] = value
            owner._non_persistent_buffers_set.add(name)
        elif target in constants:
            vars(self)[name] = value

    def _uses(self, key: str) -> bool:
        named = (node.target for node in self.graph.nodes if node.op in ("get_attr", "call_module"))
        return not {SOURCE_MODEL, *lineage(key)}.isdisjoint(named)

    @property
    def runs_python(self) -> bool:
        """True if its graph calls code of the user's, which may expect contiguous tensors."""
        return self.meta["runs_python"]

    def idle_parameters(self) -> set[nn.Parameter]:
        """Those of the model that its forward never reads."""
        named = dict(self.named_parameters(remove_duplicate=False))
        used = {x for name, x in named.items() if name not in self.meta["idle_keys"]}
        return set(named.values()) - used

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """In the order in which the graph first uses them, with what passes added after."""
        ranks = {path: rank for rank, path in enumerate(self.meta.get("parameter_order", ()))}
        seen: set[nn.Parameter] = set()
        for name, parameter in _sorted_tree(super().named_parameters("", recurse, False), ranks):
            if not (remove_duplicate and parameter in seen):
                seen.add(parameter)
                yield joined(prefix, name), parameter

    def train(self, mode: bool = True) -> Self:
        """The model's own `train` or `eval` decides the modes of its modules."""
        for module in self.modules():
            module.training = mode
        self.source_model.train() if mode else self.source_model.eval()
        for path, module in self.named_modules():
            if path not in self.meta["model_paths"]:  # a quantizer learns even in a frozen part
                module.training = mode
        return self

    def __getattr__(self, name: str) -> Any:
        """The model's plain attributes, such as `num_classes`, are the network's too."""
        held = vars(vars(self)[SOURCE_MODEL]) if SOURCE_MODEL in vars(self) else {}
        return (
            held[name] if name in held and not callable(held[name]) else super().__getattr__(name)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # fx would trace the code again, and keep only the modules that the graph calls.
        state = {key: value for key, value in vars(self).items() if key != "_graph"}
        return _empty_network, (type(self).__name__,), pickling.pack(state, self.graph)

    def __setstate__(self, packed: Any) -> None:
        state, graph = pickling.unpack(packed)
        vars(self).update(state)
        self.graph = graph

    def __deepcopy__(self, memo: dict[int, Any]) -> "Network":
        make, arguments, packed = self.__reduce__()
        duplicate = memo[id(self)] = make(*arguments)
        copy_computed_tensors(all_modules(self), memo)
        duplicate.__setstate__(copy.deepcopy(packed, memo))
        return duplicate


def _empty_network(name: str) -> Network:
    return Network(nn.Module(), fx.Graph(), name)


def _sorted_tree(
    entries: Iterator[tuple[str, nn.Parameter]], ranks: dict[str, int]
) -> list[tuple[str, nn.Parameter]]:
    """Each module's own parameters and then its children, by rank. The unranked come last."""
    listed, ranks = list(entries), dict(ranks)
    for name, _ in listed:
        for path in lineage(name):
            ranks.setdefault(path, len(ranks))
    return sorted(listed, key=lambda e: [(path != e[0], ranks[path]) for path in lineage(e[0])])


def _fit_stored_state(net: Network, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    """Checkpoints of version 1 hold the graph's constants, and lack what the graph does not use."""
    own = net.state_dict(keep_vars=True)
    unsaved = {name for name, _ in net.named_buffers()} - own.keys()
    for key in [key for key in state if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        holder, _, last = name.rpartition(".")
        if name in own:
            continue
        if name in unsaved or re.fullmatch(r"_tensor_constant\d+(\.weight)?", name):
            del state[key]
        elif f"{name}.weight" in own:  # a bare parameter, in whose place a layer now stands
            state[f"{key}.weight"] = state.pop(key)
        elif holder in own:  # and the other way round
            stored = state.pop(key)
            state.update({prefix + holder: stored} if last == "weight" else {})
    for name in own.keys() & net.meta["idle_keys"]:
        state.setdefault(prefix + name, own[name])


def is_standard(module: Any) -> bool:
    """True for a layer of PyTorch's that passes know, and for a subclass that computes the same."""
    kind = next((kind for kind in _STANDARD if isinstance(module, kind)), None)
    if kind is None or getattr(module, "inplace", False):
        return False
    if isinstance(module, WEIGHTED) and not {"weight", "bias"} <= module._parameters.keys():
        return False  # pruned or parametrized
    return all(
        name not in vars(module) and getattr(type(module), name, None) is getattr(kind, name, None)
        for name in ("forward", "_conv_forward", "__call__")
    )


def freezes_itself(module: object) -> bool:
    """True if it has `freeze(self, x)`, and not a method of that name which stops its training."""
    if not callable(method := getattr(module, "freeze", None)) or isinstance(method, nn.Module):
        return False
    first = next(iter(inspect.signature(method).parameters.values()), None)
    is_required = first and first.default is first.empty and first.kind != first.VAR_KEYWORD
    return bool(first and is_required and first.annotation not in (int, bool, str, "int", "bool"))


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def all_modules(module: nn.Module) -> list[nn.Module]:
    """Its modules, and for a network the model that it stands for."""
    return [*module.modules(), *([module.source_model] if isinstance(module, Network) else [])]


def remove_dead_code(net: Network) -> None:
    net.graph.eliminate_dead_code(
        lambda node: node.op in ("placeholder", "output") or bool(node.meta.get("has_effect"))
    )
    net.recompile()


def input_shapes(net: nn.Module) -> list[tuple[int, ...]]:
    """The shape of one sample of each of a prepared network's inputs."""
    if not isinstance(net, Network):
        raise QCompileError(
            f"expected the network that qcompile.prepare returned, not {type(net).__name__}"
        )
    return net.meta["input_shapes"]


def device_of(module: nn.Module) -> torch.device:
    return next(chain(module.parameters(), module.buffers()), torch.zeros(0)).device


def called_module(node: fx.Node) -> nn.Module | None:
    net = node.graph.owning_module
    return net.get_submodule(str(node.target)) if net and node.op == "call_module" else None


def op_name(node: fx.Node) -> str:
    """One name for a function and its method: `relu` for `torch.relu`, `F.relu` and `x.relu`."""
    if node.op in ("call_method", "call_function"):
        return plain_name(node.target)
    module = called_module(node)
    return node.op if module is None else type(module).__name__


def sample_shape(node: fx.Node) -> tuple[int, ...] | None:
    """The shape of one sample, for a traced tensor that depends on the input."""
    return node.meta.get("shape")


def module_path(node: fx.Node) -> str:
    return str(node.target if node.op == "call_module" else node.meta.get("path", ""))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def lineage(path: str) -> list[str]:
    """`a.b` and the paths that hold it, outermost first."""
    parts = path.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def free_path(net: nn.Module, wanted: str) -> str:
    """`wanted`, numbered if a module or parameter already has that path."""
    parent, _, name = wanted.rpartition(".")
    owner = dict(net.named_modules(remove_duplicate=False)).get(parent)
    candidates = (f"{name}_{n}" if n else name for n in range(len(dir(owner)) + 2))
    return joined(parent, next(name for name in candidates if not hasattr(owner, name)))


def located(message: object, path: str, source: str = "") -> QCompileError:
    """An error that says where in the user's model it arose."""
    where = f"module {path!r}" if path else "the model's forward"
    return QCompileError(f"{message}\n  in {where}" + (f", {source}" if source else ""))
