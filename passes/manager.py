"""What a pass is, and the loop that runs passes and checks their work."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from qcompile import ir
from qcompile.errors import QCompileError, describe, unknown_name

G = TypeVar("G")


class PassError(QCompileError):
    """A pass raised, or left a bad graph."""


@dataclass(frozen=True)
class Pass(Generic[G]):
    """A call from graph to graph. Subclasses are frozen dataclasses whose fields are options."""

    stage: ClassVar[Literal["training", "lowering"]]
    name: ClassVar[str]
    """`FoldBatchNorm` is named `fold-batch-norm`."""

    before: str | None = field(default=None, kw_only=True, repr=False)
    after: str | None = field(default=None, kw_only=True, repr=False)
    """The name of the pass next to which it runs. With neither, it runs first."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()

    def __call__(self, graph: G) -> G:
        raise NotImplementedError

    def check(self, before: G, after: G) -> None:
        """Raise unless `after` is a sound graph of this pass's stage."""
        raise NotImplementedError


@dataclass(frozen=True)
class LoweringPass(Pass[ir.Graph]):
    """Rewrites the typed IR. Override `rule` to work node by node, or `__call__` for the whole."""

    stage = "lowering"
    tolerance: ClassVar[float] = 1e-3
    """How far `--check-passes` lets it move an output, as a share of that output's largest value.
    A pass that approximates on purpose declares a larger one."""

    def rule(self, node: ir.Node, shared: ir.Shared) -> ir.Node | None:
        """The node's replacement, or None to keep it."""
        raise NotImplementedError

    def __call__(self, graph: ir.Graph) -> ir.Graph:
        return ir.rewrite(graph, self.rule)

    def check(self, before: ir.Graph, after: ir.Graph) -> None:
        if not isinstance(after, ir.Graph):
            raise ir.IRError(f"it returned {type(after).__name__}, not a graph")
        ir.verify(after)
        if (before.input_shapes, before.output_shapes) != (after.input_shapes, after.output_shapes):
            raise ir.IRError("it changed the graph's inputs or outputs")


P = TypeVar("P", bound=Pass[Any])


def arrange(standard: Sequence[P], extra: Iterable[P]) -> list[P]:
    """`standard`, with each of `extra` in the place that it asks for."""
    steps = list(standard)
    for step in extra:
        if not isinstance(step, Pass) or step.stage != standard[0].stage:
            raise QCompileError(f"{getattr(step, 'name', step)} is not a {standard[0].stage} pass")
        if step.before and step.after:
            raise QCompileError(f"pass {step.name} may go before a pass or after one, not both")
        names, neighbour = [each.name for each in steps], step.after or step.before
        if neighbour and neighbour not in names:
            raise unknown_name(f"{step.stage} pass", neighbour, names)
        place = (
            names.index(neighbour) if neighbour else [s is standard[0] for s in steps].index(True)
        )
        while (
            step.after and place < len(steps) and step.after in (names[place], steps[place].after)
        ):
            place += 1
        steps.insert(place, step)
    return steps


def run_passes(
    graph: G, passes: Iterable[Pass[G]], observe: Callable[[Pass[G], G], None] | None = None
) -> G:
    """Apply `passes` in order, checking each result and then showing it to `observe`."""
    for step in passes:
        try:
            result = step(graph)
            step.check(graph, result)
            if observe:
                observe(step, result)
        except Exception as error:
            raise PassError(f"pass {step.name} failed: {describe(error)}") from error
        graph = result
    return graph
