"""Passes that rewrite the typed IR into the form that kernels run."""

from collections.abc import Container

from qcompile.ir import Op
from qcompile.passes.lowering.affines import FoldBatchNorm, FoldScales, MergeAffines
from qcompile.passes.lowering.attention import FuseAttention, ReadHeadsInPlace
from qcompile.passes.lowering.cleanup import RemoveDeadCode, ShareDuplicates
from qcompile.passes.lowering.concats import SimplifyConcats
from qcompile.passes.lowering.decomposition import Decompose
from qcompile.passes.lowering.fixed_point import FixedPoint
from qcompile.passes.lowering.flatten import AbsorbFlatten
from qcompile.passes.lowering.norms import FuseLayerNorm
from qcompile.passes.lowering.nudges import FuseNudges
from qcompile.passes.lowering.packing import Estimate, PackBits
from qcompile.passes.lowering.picks import HoistPicks
from qcompile.passes.lowering.rearrangements import HoistElementwise, MergeMoves
from qcompile.passes.lowering.recognition import DropUnreachedZero, RecogniseQuantizers
from qcompile.passes.lowering.reorder import HoistQuantizers, SinkAffines
from qcompile.passes.lowering.rounding import DropRoundedClips
from qcompile.passes.lowering.thresholds import IntegerThresholds
from qcompile.passes.manager import LoweringPass, arrange

__all__ = [
    "AbsorbFlatten",
    "Decompose",
    "DropRoundedClips",
    "DropUnreachedZero",
    "FixedPoint",
    "FoldBatchNorm",
    "FoldScales",
    "FuseAttention",
    "FuseLayerNorm",
    "FuseNudges",
    "HoistElementwise",
    "HoistPicks",
    "HoistQuantizers",
    "IntegerThresholds",
    "MergeAffines",
    "MergeMoves",
    "PackBits",
    "ReadHeadsInPlace",
    "RecogniseQuantizers",
    "RemoveDeadCode",
    "ShareDuplicates",
    "SimplifyConcats",
    "SinkAffines",
    "pipeline",
    "simplifications",
]

FUSIONS = FuseLayerNorm, FuseAttention, ReadHeadsInPlace, MergeMoves, FuseNudges
"""The passes that put one op in the place of several."""


def simplifications(has_kernel: Container[type[Op]] = ()) -> tuple[LoweringPass, ...]:
    """The passes that suit every target."""
    return (
        RemoveDeadCode(),
        FoldBatchNorm(),
        Decompose(has_kernel),
        RecogniseQuantizers(),
        HoistQuantizers(),
        SinkAffines(),
        AbsorbFlatten(),
        IntegerThresholds(),  # before merging, which changes how floats round
        DropUnreachedZero(),
        DropRoundedClips(),
        MergeAffines(),
        FoldScales(),
    )


def pipeline(
    estimate: Estimate, has_kernel: Container[type[Op]] = (), has_fpu: bool = True
) -> tuple[LoweringPass, ...]:
    extra = [kind(after="decompose") for kind in (*FUSIONS, HoistElementwise, SimplifyConcats)]
    steps = [*arrange(simplifications(has_kernel), extra), HoistPicks()]
    steps += [] if has_fpu else [FixedPoint()]
    return *steps, PackBits(estimate), ShareDuplicates()
