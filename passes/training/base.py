"""The base class of training passes, and the edits that most of them need."""

from dataclasses import dataclass

from torch import fx, nn

from qcompile.frontend.torch.network import Network, free_path, remove_dead_code
from qcompile.passes.manager import Pass


@dataclass(frozen=True)
class TrainingPass(Pass[Network]):
    """Edits the network in place. Override `edit`."""

    stage = "training"

    def edit(self, net: Network) -> None:
        raise NotImplementedError

    def __call__(self, graph: Network) -> Network:
        self.edit(graph)
        remove_dead_code(graph)
        return graph

    def check(self, before: Network, after: Network) -> None:
        after.graph.lint()


def add_call(net: Network, module: nn.Module, path: str, *inputs: fx.Node) -> fx.Node:
    """Call a new `module` at the graph's insertion point. Its result is shaped as its input."""
    path = free_path(net, path)
    net.add_submodule(path, module)
    node = net.graph.call_module(path, inputs)
    describe_like(node, inputs[0])
    return node


def describe_like(node: fx.Node, other: fx.Node) -> None:
    """Give a new node the shape of `other`, and its place in the user's model."""
    node.meta |= {key: other.meta[key] for key in ("path", "source", "shape") if key in other.meta}


def insert_module(net: Network, after: fx.Node, module: nn.Module, path: str) -> fx.Node:
    """Pass `after`'s result through `module` on its way to every reader."""
    with net.graph.inserting_after(after):
        node = add_call(net, module, path, after)
    after.replace_all_uses_with(node, lambda user: user is not node)
    return node


def calls_of(net: Network, paths: tuple[str, ...]) -> list[fx.Node]:
    return [node for node in net.graph.nodes if node.op == "call_module" and node.target in paths]


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """The node's inputs that carry data from the network's input."""
    return [source for source in node.all_input_nodes if "shape" in source.meta]
