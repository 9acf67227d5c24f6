"""Passes that edit the torch.fx graph, where autograd lives."""

from qcompile.passes.training.activations import BypassRectifiers, InsertShiftedPReLU
from qcompile.passes.training.base import TrainingPass, insert_module
from qcompile.passes.training.batch_norm import PinBatchNormRounding
from qcompile.passes.training.branches import ReplicateBlocks
from qcompile.passes.training.quantize import InsertAccumulators, InsertQuantizers

__all__ = [
    "BypassRectifiers",
    "InsertAccumulators",
    "InsertQuantizers",
    "InsertShiftedPReLU",
    "PinBatchNormRounding",
    "ReplicateBlocks",
    "TrainingPass",
    "insert_module",
]
