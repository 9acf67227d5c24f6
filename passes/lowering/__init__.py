"""Passes that rewrite the typed IR into the form that kernels run."""

from qcompile.passes.lowering.affines import FoldBatchNorm, FoldScales, MergeAffines
from qcompile.passes.lowering.cleanup import RemoveDeadCode, ShareDuplicates
from qcompile.passes.lowering.flatten import AbsorbFlatten
from qcompile.passes.lowering.packing import Estimate, PackBits
from qcompile.passes.lowering.reorder import HoistQuantizers, SinkAffines
from qcompile.passes.lowering.thresholds import IntegerThresholds
from qcompile.passes.manager import LoweringPass

__all__ = [
    "AbsorbFlatten",
    "FoldBatchNorm",
    "FoldScales",
    "HoistQuantizers",
    "IntegerThresholds",
    "MergeAffines",
    "PackBits",
    "RemoveDeadCode",
    "ShareDuplicates",
    "SinkAffines",
    "pipeline",
    "simplifications",
]


def simplifications() -> tuple[LoweringPass, ...]:
    """The passes that suit every target."""
    return (
        RemoveDeadCode(),
        FoldBatchNorm(),
        HoistQuantizers(),
        SinkAffines(),
        AbsorbFlatten(),
        IntegerThresholds(),  # before merging, which changes how floats round
        MergeAffines(),
        FoldScales(),
    )


def pipeline(estimate: Estimate) -> tuple[LoweringPass, ...]:
    return *simplifications(), PackBits(estimate), ShareDuplicates()
