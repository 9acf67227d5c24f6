"""Schedules that were measured to beat the cost model's, and the file that keeps them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from qcompile.codegen.kernels.tiling import Tiling, candidates
from qcompile.codegen.steps import Step
from qcompile.common.files import staged
from qcompile.errors import QCompileError, check_format

FORMAT_VERSION = 1


def workload(step: Step) -> str:
    """All that a convolution's best tile depends on."""
    assert step.microkernel
    kernel, conv = step.microkernel, step.microkernel.conv
    parts = (
        f"{kernel.target.architecture}/{kernel.target.vector_bits}",
        f"{type(kernel).__name__}*{kernel.passes}",
        "{}x{}x{}".format(*step.head.input.type.shape),
        f"{conv.window} to {step.head.type.channels}/{conv.groups}",
        "+".join(node.op.name for node in step.all_nodes[1:]),
    )
    return " ".join(parts).strip()


@dataclass
class Tunings:
    tilings: dict[str, Tiling] = field(default_factory=dict)

    @classmethod
    def load(cls, path: str | Path) -> "Tunings":
        try:
            document = json.loads(Path(path).read_bytes())
            check_format(path, document.get("version"), FORMAT_VERSION)
            return cls({key: Tiling(**fields) for key, fields in document["tilings"].items()})
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise QCompileError(f"cannot read tunings from {path}: {error}") from error

    def save(self, path: str | Path) -> None:
        tilings = {key: asdict(tiling) for key, tiling in sorted(self.tilings.items())}
        with staged(Path(path)) as draft:
            draft.write_text(
                json.dumps({"version": FORMAT_VERSION, "tilings": tilings}, indent=1) + "\n"
            )

    def __call__(self, step: Step) -> Tiling | None:
        if not step.microkernel or not (tiling := self.tilings.get(workload(step))):
            return None
        if tiling not in (valid := candidates(step)):
            raise QCompileError(f"the tuned {tiling} does not suit {step.head.name}; tune again")
        return valid[valid.index(tiling)]
