"""Groups nodes into kernels, and gives a buffer to each value that passes between them."""

from collections import Counter
from dataclasses import dataclass, field, replace

from qcompile.codegen.layout import Encoding, Layout, round_up
from qcompile.codegen.microkernels import Microkernel, choose_microkernel
from qcompile.codegen.operands import Buffer, Port
from qcompile.codegen.targets import Target
from qcompile.ir import Bits, Graph, Node, ops
from qcompile.ir.types import WORD_BITS
from qcompile.ir.window import NO_PADDING, Padding

_TAKE_EPILOGUES = (ops.Input, ops.Convolution, ops.Pooling, ops.Elementwise)
LEAST_JOINED_BYTES = 128 << 10  # less would stay in cache anyway


@dataclass(eq=False)
class Step:
    """One kernel: a node, and elementwise nodes applied to its result while it is in registers.

    A step with no nodes hands `source` to the caller.
    """

    nodes: list[Node]
    width: int  # channels handled at once
    microkernel: Microkernel | None = None
    port: Port | None = None
    source: Node | None = None
    reads: dict[Node, Buffer] = field(default_factory=dict)
    operand: Buffer | None = None  # a convolution's input, in the encoding that it asked for
    writes: list[Buffer] = field(default_factory=list)
    follower: "Step | None" = None  # a pool that takes this one's rows while they are in cache
    overwrites: dict[Buffer, Buffer] = field(default_factory=dict)  # a read, and the write over it

    @property
    def head(self) -> Node:
        return self.source or self.nodes[0]

    @property
    def epilogue(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, ops.Elementwise)]

    @property
    def blocks(self) -> int:
        return -(-self.head.type.channels // self.width)

    @property
    def all_nodes(self) -> list[Node]:
        return self.nodes + (self.follower.nodes if self.follower else [])

    @property
    def buffers_read(self) -> list[Buffer]:
        later = self.follower.buffers_read if self.follower else []
        buffers = [*self.reads.values(), *filter(None, [self.operand]), *later]
        return [buffer for buffer in buffers if not buffer.layout.ring]

    @property
    def buffers_written(self) -> list[Buffer]:
        return (self.follower or self).writes


def plan_steps(graph: Graph, target: Target) -> list[Step]:
    steps, homes = _fuse(graph, target)
    steps += [
        Step([], 1, port=Port("outputs", index), source=node)
        for index, node in enumerate(graph.outputs)
    ]
    _assign_buffers(steps, homes)
    return _join_pools([step for step in steps if step.writes or step.source], homes)


def _join_pools(steps: list[Step], homes: dict[Node, Step]) -> list[Step]:
    """A convolution whose large result only a pool reads moves to that pool's place."""
    readers = Counter(buffer for step in steps for buffer in step.buffers_read)
    joined = {}
    for pool in (step for step in steps if step.nodes and isinstance(step.head.op, ops.Pooling)):
        conv, buffer = homes[pool.head.input], pool.reads[pool.head.input]
        is_private = conv.writes == [buffer] and readers[buffer] == 1
        if not (is_private and conv.microkernel) or conv.microkernel.streams_weights:
            continue
        if buffer.layout.nbytes >= LEAST_JOINED_BYTES and (ring := _rows_needed(pool)):
            buffer.layout = replace(buffer.layout, ring=ring)
            conv.follower, joined[pool] = pool, conv
    return [joined.get(step, step) for step in steps if not step.follower]


def _rows_needed(pool: Step) -> int:
    """The ring that serves a pool which moves steadily down its input; otherwise 0."""
    op, source = pool.head.op, pool.head.input
    if not isinstance(op, ops.MaxPool | ops.AvgPool) or op.window.dilation[0] > 1:
        return 0
    ring = 1 << (op.window.size[0] - 1).bit_length()
    read_again = any(source in node.inputs for node in pool.epilogue)
    return 0 if read_again or ring >= source.type.shape[0] else ring


def _fuse(graph: Graph, target: Target) -> tuple[list[Step], dict[Node, Step]]:
    """An elementwise node joins the last step that it waits for, if their shapes agree."""
    steps: list[Step] = []
    numbers: dict[Node, int] = {}
    inputs, users = graph.inputs, graph.users()
    for node in graph.nodes:
        if isinstance(node.op, ops.Elementwise):
            latest = max(numbers[source] for source in node.inputs)
            head = steps[latest].head
            if isinstance(head.op, _TAKE_EPILOGUES) and head.type.shape == node.type.shape:
                steps[latest].nodes.append(node)
                numbers[node] = latest
                continue
        step = Step([node], min(target.width, 1 << (node.type.channels - 1).bit_length()))
        if isinstance(node.op, ops.Convolution):
            step.microkernel = choose_microkernel(node, target, _zero_may_matter(users[node]))
            step.width = step.microkernel.width
        elif isinstance(node.op, ops.Input):
            step.port = Port("inputs", inputs.index(node))
        numbers[node] = len(steps)
        steps.append(step)
    return steps, {node: steps[number] for node, number in numbers.items()}


def _zero_may_matter(users: list[Node]) -> bool:
    """Unless a sum is shifted first, a sign could tell its exact zero from rounding noise."""
    return not (users and all(isinstance(u.op, ops.Affine) and u.op.shift.all() for u in users))


@dataclass
class _Demand:
    """What the readers of one encoding of one value need of its layout."""

    multiple: int
    halo: Padding = NO_PADDING


def _assign_buffers(steps: list[Step], homes: dict[Node, Step]) -> None:
    demands: dict[tuple[Node, Encoding], _Demand] = {}

    def demand(node: Node, encoding: Encoding, multiple: int, halo: Padding = NO_PADDING) -> None:
        entry = demands.setdefault((node, encoding), _Demand(homes[node].width))
        entry.multiple = max(entry.multiple, multiple)
        rows, columns = (
            (max(a[0], b[0]), max(a[1], b[1])) for a, b in zip(entry.halo, halo, strict=True)
        )
        entry.halo = rows, columns

    for step in steps:
        if kernel := step.microkernel:
            demand(step.head.input, kernel.encoding, kernel.reach, kernel.halo)
        for node in _plain_reads(step, homes):
            broadcast = node.type.channels == 1
            demand(node, Encoding.plain(node.type), 1 if broadcast else step.width)

    buffers = {}
    for (node, encoding), entry in demands.items():
        layout = Layout.of(node.type, encoding, entry.multiple, entry.halo)
        written = round_up(node.type.channels, max(8, homes[node].width))
        gaps = isinstance(node.type.element, Bits) and written < layout.pitch * WORD_BITS
        buffers[node, encoding] = Buffer(node, layout, gaps)
        homes[node].writes.append(buffers[node, encoding])
    for step in steps:
        step.reads = {n: buffers[n, Encoding.plain(n.type)] for n in _plain_reads(step, homes)}
        if step.microkernel:
            step.operand = buffers[step.head.input, step.microkernel.encoding]


def _plain_reads(step: Step, homes: dict[Node, Step]) -> list[Node]:
    if step.source:
        return [step.source]
    readers = step.epilogue if step.microkernel else step.nodes
    return [source for node in readers for source in node.inputs if homes[source] is not step]
