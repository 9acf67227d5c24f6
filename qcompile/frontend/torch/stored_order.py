"""The order of a network's parameters, by which checkpoints index an optimizer's state."""

from torch import fx

from qcompile.frontend.torch.network import LAYER_FUNCTIONS, lineage, op_name


def parameter_order(graph: fx.Graph) -> list[str]:
    """The paths that the graph uses, in the order of first use.

    A module that calls a layer's function on its own weights comes after its siblings.
    """
    early: list[str] = []
    late: list[str] = []
    for node in graph.nodes:
        if node.op not in ("get_attr", "call_module"):
            continue
        early += lineage(str(node.target))
        owner, _, name = str(node.target).rpartition(".")
        is_applied = any(op_name(user) in (*LAYER_FUNCTIONS, "batch_norm") for user in node.users)
        if node.op == "get_attr" and name == "weight" and is_applied:
            late.append(owner)
    return list(dict.fromkeys([path for path in early if path not in late] + late))
