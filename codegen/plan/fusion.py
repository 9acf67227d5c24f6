"""Groups a graph's nodes into steps, and chooses each convolution's microkernel."""

from collections.abc import Callable

from qcompile.codegen.microkernels import Choice, Microkernel
from qcompile.codegen.microkernels.choice import applicable_kernels
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.operands import Port
from qcompile.codegen.targets import InstructionSet
from qcompile.errors import QCompileError
from qcompile.ir import Graph, Node, Op, match, ops

Chooser = Callable[[list[Node], list[Microkernel]], Choice | None]
"""Picks from the microkernels that can run a step's nodes."""


def fuse(
    graph: Graph, isa: InstructionSet, takes_epilogue: Callable[[Op], bool], choose: Chooser
) -> list[Step]:
    """An elementwise node joins the last step that it waits for, if their shapes agree."""
    steps: list[Step] = []
    numbers: dict[Node, int] = {}
    inputs, users = graph.inputs, graph.users()
    shortcuts = {node: _decoded_shortcut(node, users, graph.outputs) for node in graph.nodes}
    delayed = {link for links in shortcuts.values() for link in links}
    for node in graph.nodes:
        if node in delayed:
            continue
        if isinstance(node.op, ops.Elementwise):
            nodes = [*shortcuts[node], node]
            latest = max(numbers[x] for each in nodes for x in each.inputs if x not in nodes)
            head = steps[latest].head
            if takes_epilogue(head.op) and head.type.shape == node.type.shape:
                steps[latest].nodes += nodes
                numbers[node] = latest
                continue
        width = min(isa.block_width, 1 << (node.type.channels - 1).bit_length())
        port = Port("inputs", inputs.index(node)) if isinstance(node.op, ops.Input) else None
        numbers[node] = len(steps)
        steps.append(Step([*shortcuts[node], node], isa, width, port))

    for step in (step for step in steps if isinstance(step.head.op, ops.Convolution)):
        step.choice = choose(step.nodes, kernels_for(step, users[step.head]))
        if not step.choice:
            raise QCompileError(f"no microkernel for {isa.name} can run {step.head.name}")
        step.width = step.choice.kernel.width
    outputs = enumerate(graph.outputs)
    return steps + [Step([], isa, 1, Port("outputs", n), source=node) for n, node in outputs]


def _decoded_shortcut(
    node: Node, users: dict[Node, list[Node]], outputs: tuple[Node, ...]
) -> list[Node]:
    """The nodes that turn codes into one of a sum's inputs, if only the sum needs them.

    They wait for it, so that the shortcut is stored as bytes instead of floats.
    """
    if not isinstance(node.op, ops.Add):
        return []
    for source in node.inputs:
        chain = match(source, ops.Affine, ops.Decode)
        is_private = users[source] == [node] and source not in outputs
        if chain and is_private and source.type.shape == node.type.shape:
            return chain[::-1] if users[chain[1]] == [source] else [source]
    return []


def kernels_for(step: Step, users: list[Node]) -> list[Microkernel]:
    """The microkernels that can run a convolution whose sums `users` read."""
    # Unless a sum is shifted first, a sign could tell its exact zero from rounding noise.
    is_shifted = users and all(isinstance(u.op, ops.Affine) and u.op.shift.all() for u in users)
    return applicable_kernels(step.head, step.isa, exact_zeros=not is_shifted)
