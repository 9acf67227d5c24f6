"""Kernels, tiles and schedules that were measured to be fastest, and the file that keeps them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tvm.s_tir.schedule import Trace

from qcompile.codegen.microkernels import Choice, Microkernel, TileShape
from qcompile.codegen.schedules.standard import Layer, Schedule, default_schedule
from qcompile.codegen.schedules.tunings_version1 import migrate
from qcompile.codegen.targets import InstructionSet
from qcompile.common.files import staged
from qcompile.errors import QCompileError, check_format
from qcompile.ir import Codebook, Int, Node, ops

FORMAT_VERSION = 2
COSTLY_OPS = ("add", "multiply", "sigmoid", "threshold", "round")


def workload(nodes: Sequence[Node], isa: InstructionSet) -> str:
    """What a convolution's best tile depends on, apart from its operands. It is the first node."""
    head = nodes[0]
    assert isinstance(head.op, ops.Convolution)
    parts = (
        f"{isa.architecture.name}/{isa.vector_bits}",
        "{}x{}x{}".format(*head.input.type.shape),
        f"{head.op.window} to {head.type.channels}/{head.op.groups}",
        *(name for name in COSTLY_OPS if any(node.op.name == name for node in nodes)),
    )
    return " ".join(parts)


def operands(node: Node) -> str:
    """The kinds of number that a convolution multiplies."""
    assert isinstance(node.op, ops.Convolution)
    weight, inputs = node.op.weight, node.input.type.element
    levels = f"{weight.levels.shape[1]} levels" if isinstance(weight, Codebook) else "f32"
    # The ends of a range move with each calibration, but its length does not.
    values = f"{inputs.hi - inputs.lo + 1} integers" if isinstance(inputs, Int) else inputs
    return f"{values} by {levels}"


@dataclass(frozen=True)
class Tuning:
    kernel: str
    tile: TileShape
    trace: Any = None  # TVM's record of the schedule, as JSON; None for the default schedule
    operands: str | None = None  # None for any that the kernel takes

    def choice_among(self, kernels: Sequence[Microkernel]) -> Choice | None:
        for kernel in kernels:
            if kernel.name == self.kernel and self.operands in (None, operands(kernel.node)):
                if not kernel.inner_loop.allows(self.tile, kernel.grid, kernel.blocks):
                    raise QCompileError(
                        f"the tuned {self.tile} does not suit {kernel.node.name}; tune again"
                    )
                return Choice(kernel, self.tile)
        return None

    def apply(self, schedule: Schedule, layer: Layer) -> None:
        if self.trace is None:
            default_schedule(schedule, layer)
        else:
            Trace.apply_json_to_schedule(self.trace, schedule)


def trace_as_json(schedule: Schedule) -> Any:
    return json.loads(json.dumps(schedule.trace.as_json(), default=int))


@dataclass
class Tunings:
    """For each workload, a tuning for each kind of operands that it was measured with."""

    by_workload: dict[str, list[Tuning]] = field(default_factory=dict)

    def with_tuning(self, workload: str, tuning: Tuning) -> "Tunings":
        others = (t for t in self.by_workload.get(workload, []) if t.operands != tuning.operands)
        return Tunings(self.by_workload | {workload: [tuning, *others]})

    def find(self, nodes: Sequence[Node], kernels: Sequence[Microkernel]) -> Tuning | None:
        """The first tuning of this step's workload whose kernel is one of `kernels`."""
        tunings = self.by_workload.get(workload(nodes, kernels[0].isa), []) if kernels else []
        return next((tuning for tuning in tunings if tuning.choice_among(kernels)), None)

    @classmethod
    def load(cls, path: str | Path) -> "Tunings":
        try:
            document = json.loads(Path(path).read_bytes())
            check_format(path, document.get("version"), FORMAT_VERSION)
            stored = (
                migrate(document, COSTLY_OPS) if document["version"] == 1 else document["tunings"]
            )
            return cls({key: list(map(_tuning, entries)) for key, entries in stored.items()})
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise QCompileError(f"cannot read tunings from {path}: {error}") from error

    def save(self, path: str | Path) -> None:
        lines = ",\n".join(
            f"{json.dumps(key)}: {json.dumps(list(map(asdict, tunings)))}"
            for key, tunings in sorted(self.by_workload.items())
        )
        with staged(Path(path)) as draft:
            draft.write_text(f'{{"version": {FORMAT_VERSION}, "tunings": {{\n{lines}\n}}}}\n')


def _tuning(fields: dict[str, Any]) -> Tuning:
    tile = TileShape(**{name: int(size) for name, size in fields["tile"].items()})
    return Tuning(fields["kernel"], tile, fields.get("trace"), fields.get("operands"))
