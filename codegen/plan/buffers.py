"""Gives a buffer to each value that passes between steps, laid out as its readers need."""

from dataclasses import dataclass

from qcompile.codegen.microkernels import InputFormat
from qcompile.codegen.plan.steps import Step
from qcompile.codegen.storage.layout import Encoding, Layout
from qcompile.codegen.storage.operands import Buffer
from qcompile.common.integers import round_up
from qcompile.ir import Bits, Node
from qcompile.ir.types import WORD_BITS
from qcompile.ir.window import NO_PADDING, Padding


@dataclass
class _Demand:
    """What the readers of one encoding of one value need of its layout."""

    multiple: int
    halo: Padding = NO_PADDING

    def include(self, needed: InputFormat) -> None:
        self.multiple = max(self.multiple, needed.channel_multiple)
        rows, columns = (
            (max(a[0], b[0]), max(a[1], b[1])) for a, b in zip(self.halo, needed.halo, strict=True)
        )
        self.halo = rows, columns


def assign_buffers(steps: list[Step]) -> list[Step]:
    """Fill in each step's reads and writes, and return the steps whose results are read."""
    makers = {node: step for step in steps for node in step.nodes}
    demands: dict[tuple[Node, Encoding], _Demand] = {}

    def demand(node: Node, needed: InputFormat) -> None:
        demands.setdefault((node, needed.encoding), _Demand(makers[node].width)).include(needed)

    for step in steps:
        if step.choice:
            demand(step.head.input, step.choice.kernel.input_format)
        for node in _plain_reads(step):
            multiple = 1 if node.type.channels == 1 else step.width  # one channel is broadcast
            demand(node, InputFormat(Encoding.plain(node.type), multiple, NO_PADDING))

    buffers = {}
    for (node, encoding), entry in demands.items():
        layout = Layout.of(node.type, encoding, entry.multiple, entry.halo)
        written = round_up(node.type.channels, max(8, makers[node].width))
        gaps = isinstance(node.type.element, Bits) and written < layout.pitch * WORD_BITS
        buffers[node, encoding] = Buffer(node, layout, gaps)
        makers[node].writes.append(buffers[node, encoding])
    for step in steps:
        step.reads = {n: buffers[n, Encoding.plain(n.type)] for n in _plain_reads(step)}
        if step.choice:
            step.operand = buffers[step.head.input, step.choice.kernel.input_format.encoding]
    return [step for step in steps if step.writes or step.source]


def _plain_reads(step: Step) -> list[Node]:
    """The values from other steps that it reads, apart from a convolution's input."""
    if step.source:
        return [step.source]
    readers = step.epilogue if step.choice else step.nodes
    return [source for node in readers for source in node.inputs if source not in step.nodes]
